#!/usr/bin/env bash
# Run this on every node. Each has a daemon of its own, so batches never cross the network.
#
#   ./multi_node.sh --nnodes 2 --node-rank 0 --master-addr FIRST_NODE --nproc-per-node 8
#   ./multi_node.sh --nnodes 2 --node-rank 1 --master-addr FIRST_NODE --nproc-per-node 8
set -euo pipefail
cd "$(dirname "$0")"

h5feed serve feed.toml &
daemon=$!
trap 'kill "$daemon"; wait "$daemon"' EXIT

# The trainers wait for the daemon to come up.
torchrun "$@" train_torchrun.py
