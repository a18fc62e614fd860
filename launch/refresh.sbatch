#!/usr/bin/env bash
# One cycle of a refresh:  sbatch launch/refresh.sbatch live=live target.model=... data.path=logs
# Submit it from the clone with Draftsmith's environment active, or set DRAFTSMITH_LAUNCH to this folder.
#SBATCH --job-name=draftsmith
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=12:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

exec bash "${DRAFTSMITH_LAUNCH:-$SLURM_SUBMIT_DIR/launch}/run.sh" refresh "$@"
