#!/bin/bash
# sbatch docker/train.sbatch feed.toml train.py [ARGUMENTS...]
#
# Each node runs one daemon and one torchrun. The daemon's socket is private to this job.
# A job that is requeued runs all this again, so SCRIPT.py should resume from its checkpoint.

#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=128G
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

on_each_node() {
    set -euo pipefail
    # Not TMPDIR: a socket needs a short path, on a file system of the node's own.
    folder=$(mktemp -d /tmp/h5feed-job-XXXXXX)
    export H5FEED_ADDRESS="ipc://$folder/feed.sock"
    # Many clusters give a job a local disk there. A cache_dir in the config comes first.
    export H5FEED_CACHE_DIR="${H5FEED_CACHE_DIR:-${SLURM_TMPDIR:-}}"
    h5feed serve "$1" --listen "$H5FEED_ADDRESS" &
    daemon=$!
    trap 'kill "$daemon" 2>/dev/null || true; wait "$daemon" || true; rm -rf "$folder"' EXIT
    # Slurm may kill the trainers once this shell has ended. With a trap, the shell waits for
    # torchrun, so trainers have the time to save a checkpoint on SIGTERM.
    trap 'exit 143' TERM

    until h5feed status --json 2>/dev/null | grep '"ready": true' >/dev/null; do
        kill -0 "$daemon" 2>/dev/null || exit 1 # It has said why.
        sleep 1
    done
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" \
        --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
        --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "${@:2}"
}

: "${2:?usage: sbatch train.sbatch CONFIG.toml SCRIPT.py [ARGUMENTS...]}"
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    bash -c "$(declare -f on_each_node)"'; on_each_node "$@"' bash "$@"
