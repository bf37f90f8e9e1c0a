"""The categories that every second of a run falls into."""

PRODUCTIVE = "productive"
STARTUP = "startup"
DEVICE_INIT = "device_init"
TRAINING_PREPARATION = "training_preparation"
COMPILATION = "compilation"
DATA_LOADING = "data_loading"
STRAGGLER_WAIT = "straggler_wait"
CHECKPOINT_SAVE = "checkpoint_save"
CHECKPOINT_RESTORE = "checkpoint_restore"
EVALUATION = "evaluation"
WRITING_RESULTS = "writing_results"
STALL = "stall"
LOST_PROGRESS = "lost_progress"
DOWNTIME = "downtime"
OTHER = "other"
TUNING = "tuning"  # an event, which names a part of `training_preparation`
CUSTOM_PREFIX = "custom/"
# What the profiler costs when we run it. These are no phases of the user's, and get no finding.
SLOWDOWN_TRACE, REQUESTED_TRACE = "custom/trace_on_slowdown", "custom/telemetry_profile"
TRACES = frozenset({SLOWDOWN_TRACE, REQUESTED_TRACE})

# A step is a stall if it takes over this many typical steps, and over this much longer than one.
STALL_RATIO = 5
STALL_EXCESS = 1_000_000

FRAMEWORK_SECONDS_PER_STEP = 0.001  # of `other`, which no fix would remove
# (seconds, share of the training time): in a long run a smaller share is worth someone's attention.
_WORTH_FIXING = ((0.5, 0.05), (600.0, 0.02))


def is_worth_fixing(seconds: float, training_seconds: float, leniency: float = 1) -> bool:
    """Whether `seconds` is a large enough loss, in itself and as a share of training, to report.

    `leniency` is for time that a healthy job spends too.
    """
    return any(
        seconds >= least and seconds >= leniency * share * training_seconds for least, share in _WORTH_FIXING
    )
