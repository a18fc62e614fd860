#!/usr/bin/env bash
# A job per line of overrides:  sbatch --array=1-4 launch/sweep.sbatch launch/sweep.txt +experiment=x
# Blank lines and comments are not counted. Overrides are split at spaces, and the shell does not read them.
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

line=$(grep -Ev '^\s*(#|$)' "${1:?Name the file of overrides.}" | tr -d '\r' | sed -n "${SLURM_ARRAY_TASK_ID:?Pass --array=1-N.}p")
read -r -a arm <<<"${line:?$1 has no line number $SLURM_ARRAY_TASK_ID.}"
export WANDB_RUN_GROUP=${WANDB_RUN_GROUP:-array-$SLURM_ARRAY_JOB_ID}
exec bash "${DRAFTSMITH_LAUNCH:-$SLURM_SUBMIT_DIR/launch}/run.sh" distill "${@:2}" "${arm[@]}"
