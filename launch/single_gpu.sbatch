#!/usr/bin/env bash
# The main job on one GPU. Submit it with Draftsmith's environment active:
#   sbatch launch/single_gpu.sbatch +experiment=x
# If the job is requeued or submitted again, it resumes from its last save.
#SBATCH --job-name=draftsmith
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

exec draftsmith distill "$@"
