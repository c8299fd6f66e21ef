#!/bin/bash
# sbatch docker/pool.sbatch feed.toml train.py [ARGUMENTS...]
#
# One job in two parts: trainers on GPU nodes, and a pool of daemons on CPU nodes. H5FEED_ADDRESS
# lists the pool, so the script calls h5feed.connect(NAME, spread=True). Submit it from a folder
# that all nodes share: the job's token lies there until the job ends.

#SBATCH --partition=gpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --requeue
#SBATCH --open-mode=append

#SBATCH hetjob

#SBATCH --partition=cpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --mem=128G

set -euo pipefail

serve() {
    # Many clusters give a job a local disk there. A cache_dir in the config comes first.
    export H5FEED_CACHE_DIR="${H5FEED_CACHE_DIR:-${SLURM_TMPDIR:-}}"
    exec h5feed serve "$@"
}

train() {
    exec torchrun --nnodes "$SLURM_STEP_NUM_NODES" --node-rank "$SLURM_NODEID" \
        --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
        --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "$@"
}

stop_pool() {
    rm -rf "$folder"
    # Slurm refuses this while it requeues the job, and then stops the daemons itself.
    scancel --signal TERM "$SLURM_JOB_ID_HET_GROUP_1" 2>/dev/null || true
    wait
}

any_daemon_is_ready() {
    for address in ${H5FEED_ADDRESS//,/ }; do
        h5feed status --address "$address" --json 2>/dev/null | grep '"ready": true' >/dev/null &&
            return
    done
}

: "${2:?usage: sbatch pool.sbatch CONFIG.toml SCRIPT.py [ARGUMENTS...]}"
folder=$(mktemp -d "$PWD/.h5feed-job-XXXXXX")
trap 'rm -rf "$folder"' EXIT
h5feed token "$folder/token" >/dev/null
port=${POOL_PORT:-$((10000 + SLURM_JOB_ID % 10000))}
H5FEED_TOKEN=$(cat "$folder/token")
H5FEED_ADDRESS=$(scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_1" |
    sed "s|.*|tcp://&:$port|" | paste -sd,)
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_0" | sed -n 1p)
export H5FEED_TOKEN H5FEED_ADDRESS
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# The trainers can do without a daemon that dies, so that must not end the others.
srun --het-group 1 --kill-on-bad-exit=0 --wait 0 \
    --cpus-per-task "$SLURM_CPUS_PER_TASK_HET_GROUP_1" \
    bash -c "$(declare -f serve)"'; serve "$@"' bash \
    "$1" --listen "tcp://*:$port" --token-file "$folder/token" &
pool=$!
trap stop_pool EXIT

until any_daemon_is_ready; do
    kill -0 "$pool" 2>/dev/null || exit 1 # The daemons have said why.
    sleep 1
done
srun --het-group 0 --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK_HET_GROUP_0" \
    bash -c "$(declare -f train)"'; train "$@"' bash "${@:2}"
