#!/usr/bin/env bash
# Runs `draftsmith <arguments>` inside a SLURM job, with a rank per GPU on every node. On USR1, which the sbatch
# scripts ask for before the time limit, it lets the ranks save, and requeues the job.
#   RANKS_PER_NODE  default: the node's GPUs, or 1. With features.mode=engine, set fewer: the engine gets the rest
#   SAVE_SECONDS    how long ranks get to save before they are killed; default 240
#   MAX_REQUEUES    default 30
set -uo pipefail

host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR=${MASTER_ADDR:-$(scontrol show node "$host" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')}
export MASTER_PORT=${MASTER_PORT:-$((10000 + SLURM_JOB_ID % 20000))}
export RANKS_PER_NODE=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
export SAVE_SECONDS=${SAVE_SECONDS:-240}
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}  # srun does not inherit it.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$(((SRUN_CPUS_PER_TASK + RANKS_PER_NODE - 1) / RANKS_PER_NODE))}

torchrun=$(realpath "$(dirname "$0")")/torchrun.py
# The single quotes leave the node's number to each node. torchrun passes USR1 on only when told to.
srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit=1 bash -c 'exec python "$0" \
    --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" --nproc-per-node="$RANKS_PER_NODE" \
    --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGUSR1 \
    --no-python draftsmith "$@"' "$torchrun" "$@" &
step=$!
warned=
trap 'warned=1; kill -USR1 "$step"' USR1
trap : TERM  # SLURM sends this to the ranks itself, and they need the time to save.

# A signal ends `wait` early.
while wait "$step"; code=$?; kill -0 "$step" 2>/dev/null; do :; done
wait "$step" 2>/dev/null; last=$?
((last == 127)) || code=$last

if [[ $warned && $code != 0 && ${SLURM_RESTART_COUNT:-0} -lt ${MAX_REQUEUES:-30} ]]; then
    # One task of an array has the array's own id, and requeueing that would restart them all.
    job=$SLURM_JOB_ID
    [[ ${SLURM_ARRAY_TASK_ID:-} ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    echo "The time limit is near; requeueing job $job."
    scontrol requeue "$job"
fi
exit "$code"
