"""The names under which a journal keeps the settings that cost speed."""

# Among a run's settings, where `compare` shows them. Most are absent unless they differ from the default.
ANOMALY_DETECTION = "anomaly_detection"
LAUNCH_BLOCKING = "cuda_launch_blocking"
MATMUL_TF32 = "matmul_tf32"  # present only on a GPU that has TF32
DETERMINISTIC = "deterministic_algorithms"
CUDNN_BENCHMARK = "cudnn_benchmark"
RUN_EAGERLY = "run_eagerly"
JIT_DISABLED = "jit_disabled"

# Seen only by a survey of the step, with their time. So is anomaly detection.
OPTIMIZER_LOOP = "optimizer_loop"
HOST_COPIES = "host_copies"

# With one of these on, the time that calling operators takes is that setting's doing.
SLOWING_EVERY_OPERATOR = (ANOMALY_DETECTION, LAUNCH_BLOCKING, RUN_EAGERLY, JIT_DISABLED)
