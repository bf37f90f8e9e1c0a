"""The findings on slow starts, restores and compilation."""

from __future__ import annotations

from collections.abc import Iterator

from ..._core import categories as c
from ..._core.text import counted, duration
from ..schema import Finding
from ..spending import FIRST_BATCH
from ..time_notes import tuning_in_words, tuning_seconds
from .finding_inputs import FindingInputs

# Seconds for one attempt: the most that is ordinary, and how much of more than that no fix would remove.
_ORDINARY_START = {
    c.STARTUP: (30.0, 5.0),
    c.DEVICE_INIT: (30.0, 5.0),
    c.TRAINING_PREPARATION: (4.0, 0.5),
    c.COMPILATION: (30.0, 5.0),
    FIRST_BATCH: (15.0, 2.0),
}
_START_TITLES = {
    c.STARTUP: ("The process is slow to start", "from process start until {work} was called"),
    c.DEVICE_INIT: ("Devices are slow to come up", "bringing up accelerators and process groups"),
    c.TRAINING_PREPARATION: (
        "Set-up before the first step is slow",
        "from the call that starts {work} to the first step",
    ),
}
_WARM_UP = (
    "Look for work that waits for the first step: loading weights lazily, tuning kernels (cudnn.benchmark), "
    "or building them. Built kernels can be kept between runs, as in TRITON_CACHE_DIR."
)
_TUNE_ONCE = "Search once, and give later runs the value that it found."
RESTORE = "Read the saved model from faster storage, or shard it so that each rank reads only its part."


def compilation_findings(inputs: FindingInputs) -> Iterator[Finding]:
    again, first = inputs.spent.recurring[c.COMPILATION], beyond_ordinary(inputs, c.COMPILATION)
    if not inputs.matters(again + first):
        return
    if again >= first:
        title = "The model compiles again and again"
        evidence = (
            f"It compiled in {counted(inputs.spent.stops[c.COMPILATION], 'step')}. "
            f"Without the first, that is about {inputs.share(again)}."
        )
    elif not inputs.report.compiler_ran:
        evidence = (
            f"No compiler was seen, yet the first steps took {_by_attempt(inputs, c.COMPILATION)} extra."
        )
        yield Finding(c.COMPILATION, first, "Warm-up is slow", evidence, _WARM_UP)
        return
    else:
        title = "Compilation is slow"
        evidence = f"Compiling and warming up took {_by_attempt(inputs, c.COMPILATION)}."
    yield Finding(c.COMPILATION, again + first, title, evidence, on_compilation(inputs, again >= first))


def start_up_findings(inputs: FindingInputs) -> Iterator[Finding]:
    for category, (title, what) in _START_TITLES.items():
        if inputs.matters(seconds := beyond_ordinary(inputs, category)):
            evidence = f"It took {_by_attempt(inputs, category)}, {what.format(work=inputs.words.work)}."
            advice, tuning = on_start_up(inputs, category), tuning_seconds(inputs.account)
            if (
                category == c.TRAINING_PREPARATION
                and sum(tuning.values()) > sum(inputs.spent.once[category]) / 2
            ):
                title, advice = "Tuning takes much of the run", _TUNE_ONCE
                seconds = min(seconds, sum(tuning.values()))
                evidence = f"Of {_by_attempt(inputs, category)} of preparation, {tuning_in_words(tuning)}."
            yield Finding(category, seconds, title, evidence, advice)
    if inputs.matters(restoring := sum(inputs.spent.once[c.CHECKPOINT_RESTORE]), leniency=2):
        evidence = f"Restoring took {_by_attempt(inputs, c.CHECKPOINT_RESTORE)}."
        yield Finding(c.CHECKPOINT_RESTORE, restoring, "Restoring is slow", evidence, RESTORE)


def beyond_ordinary(inputs: FindingInputs, category: str) -> float:
    ordinary, unavoidable = _ORDINARY_START[category]
    return sum(seconds - unavoidable for seconds in inputs.spent.once[category] if seconds > ordinary)


def _by_attempt(inputs: FindingInputs, category: str) -> str:
    times = [seconds for seconds in inputs.spent.once[category] if seconds]
    return duration(sum(times)) + (f" over {len(times)} attempts" if len(times) > 1 else "")


def on_compilation(inputs: FindingInputs, is_repeated: bool) -> str:
    backend = inputs.backend
    if is_repeated:
        why = {
            "torch": ', or use torch.compile(dynamic=True). TORCH_LOGS="recompiles" names the cause',
            "jax": ". JAX_EXPLAIN_CACHE_MISSES=1 names the cause",
        }
        return (
            "Pad batches to a few fixed shapes, with the padding masked out of the loss so that "
            f"{inputs.words.outcome} will not change{why.get(backend, '')}."
        )
    variables = {"torch": "TORCHINDUCTOR_CACHE_DIR", "jax": "JAX_COMPILATION_CACHE_DIR"}
    variable = variables.get(backend, " or ".join(variables.values()))
    if backend == "tensorflow":
        return "If jit_compile is on, try it off: XLA may cost a run of this length more than it wins."
    return f"Keep the compiler's cache between runs: point {variable} at storage that outlives the job."


def on_start_up(inputs: FindingInputs, category: str) -> str:
    if category == c.STARTUP:
        return (
            "Time the imports with `python -X importtime`, keep the environment on a local disk, and do "
            "downloads and preprocessing once, outside the job."
        )
    if category == c.DEVICE_INIT:
        return "Look for a host that joins late, and at the rendezvous and network set-up (NCCL_DEBUG=INFO)."
    where = inputs.words.set_up
    return f"Cache what {where}, such as scanning or tokenizing the data, or do it once outside the job."
