#!/bin/bash
# Runs a job that has save_on_preemption until it is done, across time limits and preemptions:
#
#     sbatch --ntasks-per-node=8 --gpus-per-node=8 examples/slurm.sbatch python train.py
#
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The job makes this file if it stops on a notice. An exit code would not do, as torchrun turns 143 into 1.
export TELEMETRY_PREEMPTED_FILE="$SLURM_SUBMIT_DIR/preempted-$SLURM_JOB_ID"
rm -f "$TELEMETRY_PREEMPTED_FILE"

# The early signal reaches only what srun starts.
srun "$@"
code=$?

if [[ -e $TELEMETRY_PREEMPTED_FILE ]]; then
    rm "$TELEMETRY_PREEMPTED_FILE"
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
