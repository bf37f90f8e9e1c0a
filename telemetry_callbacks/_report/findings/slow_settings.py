"""The findings on settings that cost speed.

Each is named only where it applies, with what a change does to results.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..._core import speed_settings as names
from ..._core.categories import PRODUCTIVE
from ..._core.text import counted
from ..schema import Finding
from ..step_breakdown import SurveyedSeconds
from .finding_inputs import FindingInputs

SLOW_SETTING = "slow_setting"
_LEAST_SHARE = 0.1  # of the step, for a setting that is judged by its measured time
_LEAST_SECONDS = 0.002  # in each step; a tiny model loses a share of its step to anything
_FP32_PERCENT = 20  # of the time, in which the float32 units were busy
_BUSY_SHARE = 0.5  # of the step; a GPU that mostly waits gains little from faster kernels
_FEWEST_RETRIES = 3
_RETRIES = "system/gpu/allocation_retries"
_SAME = "Results do not change."


def slow_setting_findings(inputs: FindingInputs, found: SurveyedSeconds) -> Iterator[Finding]:
    if inputs.spent.steps:
        rules = (_anomalies, _blocking_launches, _float32, _optimizer_loop, _unpinned, _retries, _uncompiled)
        yield from filter(None, (rule(inputs, found) for rule in rules))


def _anomalies(inputs: FindingInputs, found: SurveyedSeconds) -> Finding | None:
    if inputs.settings.get(names.ANOMALY_DETECTION) is not True:
        return None
    evidence = "Each operator records a traceback, and each gradient is checked for NaN."
    if seconds := found.settings[names.ANOMALY_DETECTION]:
        evidence += f" The tracebacks alone took {inputs.share(seconds)}."
    advice = (
        "Remove detect_anomaly=True or torch.autograd.set_detect_anomaly(True) once the NaN is found. "
        "Weights do not change, but a NaN gradient then raises no error."
    )
    return Finding(SLOW_SETTING, seconds or None, "Anomaly detection is on", evidence, advice)


def _blocking_launches(inputs: FindingInputs, found: SurveyedSeconds) -> Finding | None:
    if inputs.settings.get(names.LAUNCH_BLOCKING) is not True:
        return None
    evidence = "With CUDA_LAUNCH_BLOCKING=1 each launch waits for its kernel, so Python never works ahead."
    advice = f"Unset it unless you are tracking down a CUDA error. {_SAME}"
    return Finding(SLOW_SETTING, None, "CUDA launches are blocking", evidence, advice)


def _float32(inputs: FindingInputs, found: SurveyedSeconds) -> Finding | None:
    if inputs.settings.get(names.MATMUL_TF32) is not False or found.method != "cuda":
        return None
    precision, in_float32 = inputs.settings.get("precision"), found.gpu.get("fp32_percent")
    # The counters show what runs. Without them, only a trainer knows whether the step is under autocast.
    applies = precision == "fp32" if in_float32 is None else in_float32 >= _FP32_PERCENT
    if not applies or precision not in ("fp32", None) or found.host > _BUSY_SHARE * _productive(inputs):
        return None
    if precision is None and found.gpu.get("tensor_core_percent", 0) >= (in_float32 or 0) / 4:
        return None
    evidence = "Float32 matrix products do not use this GPU's tensor cores, which are several times faster."
    if in_float32 is not None:
        evidence += f" Its float32 units were busy {in_float32:.0f}% of the time."
    advice = (
        'Call torch.set_float32_matmul_precision("high"). Products then round their inputs to 10 bits of '
        "mantissa, so results change slightly; most models do as well."
    )
    return Finding(SLOW_SETTING, None, "Float32 products run without TF32", evidence, advice)


def _optimizer_loop(inputs: FindingInputs, found: SurveyedSeconds) -> Finding | None:
    if not _is_costly(inputs, seconds := found.settings[names.OPTIMIZER_LOOP]):
        return None
    evidence = f"It launches kernels for one parameter at a time, and the GPU waited {inputs.share(seconds)}."
    advice = "Give the optimizer fused=True, or leave out foreach=False. Results change only by rounding."
    return Finding(SLOW_SETTING, seconds, "The optimizer loops over parameters", evidence, advice)


def _unpinned(inputs: FindingInputs, found: SurveyedSeconds) -> Finding | None:
    """Report batches that are copied from unpinned memory.

    A trainer's copies count as input, whose finding promises their seconds. A loop's are in the step.
    """
    if found.method != "cuda" or inputs.settings.get("pin_memory") is not False:
        return None
    in_step = found.settings[names.HOST_COPIES]
    seconds = in_step + min(
        inputs.report.input.get("train", {}).get("transfer_total_seconds", 0),
        inputs.spent.recurring["data_loading"],
    )
    if not _is_costly(inputs, seconds):
        return None
    evidence = f"The GPU waited {inputs.share(seconds)} for copies, and the loader does not pin its memory."
    advice = (
        f"Set {inputs.words.loader_prefix}pin_memory=True {inputs.words.loader_place}, and give any copy "
        f"of your own non_blocking=True. {_SAME}"
    )
    worth = in_step if _is_costly(inputs, in_step) else None
    return Finding(SLOW_SETTING, worth, "Batches are copied from unpinned memory", evidence, advice)


def _retries(inputs: FindingInputs, found: SurveyedSeconds) -> Finding | None:
    reading = inputs.report.hardware.readings.get(_RETRIES)
    if reading is None or (retries := int(reading.max - reading.min)) < _FEWEST_RETRIES:
        return None
    if retries < inputs.spent.steps / 1000:
        return None
    evidence = (
        f"An allocation failed at first {counted(retries, 'time')}. Each time, torch waited for the GPU and "
        "gave its cached memory back."
    )
    advice = (
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, which changes no result. If that is not "
        f"enough: {inputs.words.less_device_memory}"
    )
    return Finding(SLOW_SETTING, None, "The GPU's allocator keeps retrying", evidence, advice)


def _uncompiled(inputs: FindingInputs, found: SurveyedSeconds) -> Finding | None:
    if inputs.backend == "torch":  # Keras runs eagerly there by design
        return None
    if inputs.settings.get(names.RUN_EAGERLY) is True:
        title, advice = "The model runs eagerly", "Leave run_eagerly=True out of compile()"
    elif inputs.settings.get(names.JIT_DISABLED) is True and inputs.backend == "jax":
        title = "JAX's compiler is off"
        advice = "Leave out jit_compile=False, JAX_DISABLE_JIT and jax.disable_jit(), whichever is in use,"
    else:
        return None
    evidence = "Python dispatches each operator of each step, where a compiled step is one call."
    advice += " once you have finished debugging. Results change only by rounding."
    return Finding(SLOW_SETTING, found.host or None, title, evidence, advice)


def _is_costly(inputs: FindingInputs, seconds: float) -> bool:
    least = max(_LEAST_SHARE * _productive(inputs), _LEAST_SECONDS * inputs.spent.steps)
    return seconds >= least and inputs.matters(seconds)


def _productive(inputs: FindingInputs) -> float:
    return inputs.account.totals[PRODUCTIVE] / 1e6
