#!/usr/bin/env bash
# The main job on one node:  sbatch launch/one_node.sbatch +experiment=x
# With half of the GPUs for an engine:  RANKS_PER_NODE=4 sbatch launch/one_node.sbatch features.mode=engine ...
# Submit it from the clone with Draftsmith's environment active, or set DRAFTSMITH_LAUNCH to this folder.
#SBATCH --job-name=draftsmith
#SBATCH --nodes=1
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

exec bash "${DRAFTSMITH_LAUNCH:-$SLURM_SUBMIT_DIR/launch}/run.sh" distill "$@"
