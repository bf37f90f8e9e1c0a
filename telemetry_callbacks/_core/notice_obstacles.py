"""The ways of starting a job that keep a notice of preemption from its save, and what to change.

A job's settings hold the key as `notice_obstacle`. Its warning and its findings both take their words here.
"""

from __future__ import annotations

_CALL = "call telemetry.request_stop() when the notice comes"

NOTICE_OBSTACLES = {
    "windows": f"Windows ends a process without running its handler of SIGTERM: {_CALL}.",
    "side_thread": f"A fit on a side thread, as in Ray Train, cannot catch SIGTERM: {_CALL}.",
    "sagemaker": f"SageMaker's training toolkit does not pass SIGTERM on to the script: {_CALL}.",
    "slurm_without_srun": "Slurm sends its early signal only to job steps: start the script with srun.",
    "accelerate_alone": (
        "With one process, `accelerate launch` kills the job 5 s after SIGTERM, whether or not it has saved: "
        "start the script with python or torchrun."
    ),
    "shell_entry_point": (
        "The container's first process is a shell, which does not pass SIGTERM on: start Python with `exec`."
    ),
    "spawning_parent": (
        "The process that spawned the ranks dies of SIGTERM, and a scheduler then ends them: start them with "
        "torchrun."
    ),
}
