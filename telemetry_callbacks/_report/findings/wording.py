"""How advice names things in each framework. No rule asks which framework it is: it reads a row of this."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..._core.records import FIT

# Reads a numeric setting of the run, or gives None.
ReadSetting = Callable[[str], float | None]


def _rarer_in_steps(setting: ReadSetting, factor: int, steps: int) -> str:
    return f"every {steps * factor:,} steps in place of every {steps:,}"


def _rarer_in_lightning(setting: ReadSetting, factor: int, steps: int) -> str:
    interval, epochs = setting("val_check_interval"), setting("check_val_every_n_epoch")
    if isinstance(interval, int):
        # Lightning refuses an interval longer than an epoch unless batches count across epochs.
        across = ", with check_val_every_n_epoch=None" if epochs else ""
        return f"val_check_interval={interval * factor} in place of {interval}{across}"
    if interval is None:
        return _rarer_in_steps(setting, factor, steps)
    if interval < 1:
        every = f", with check_val_every_n_epoch={int(interval * factor)}" if interval * factor >= 2 else ""
        return f"val_check_interval={min(1.0, round(interval * factor, 4))} in place of {interval:g}{every}"
    return f"check_val_every_n_epoch={(epochs or 1) * factor:.0f} in place of {epochs or 1:.0f}"


def _rarer_in_keras(setting: ReadSetting, factor: int, steps: int) -> str:
    now = setting("validation_freq") or 1
    return f"validation_freq={now * factor:.0f} in place of {now:.0f}"


def _rarer_in_transformers(setting: ReadSetting, factor: int, steps: int) -> str:
    return f'eval_strategy="steps" with eval_steps={steps * factor}, in place of every {steps:,} steps'


@dataclass(frozen=True)
class Wording:
    """The words in which advice names things in one framework.

    The defaults are a plain loop's. In a template, `batches` is `steps` times the accumulation.
    """

    backend: str = ""  # where the run's settings name none
    work: str = "training"
    outcome: str = "what the model learns"
    if_batch_grows: str = ", but changes what the model learns"
    if_batches_regroup: str = "what the model learns: check the loss"
    less_device_memory: str = (
        "Use smaller micro-batches with more accumulation, or recompute activations. Smaller micro-batches "
        "change what a model with batch normalisation learns."
    )
    periodic_work: str = "an optimizer's refresh, an average of the weights, a histogram"
    # Input
    loader: str = "The DataLoader"
    loader_prefix: str = ""  # of num_workers, pin_memory and persistent_workers
    loader_place: str = "on the DataLoader"
    fetch_ahead: str = "Fetch batches ahead, in background workers."
    skip_on_resume: str = ""
    group_by_length: str = "Batch samples of like length together"
    # Checkpoints
    save_every: str = "every {steps:,} step{s}"
    saves_every: str = "every {steps:,} step{s}"
    saves_by_epoch: str = "every {epochs} epoch{s}"
    saves_by_time: str = "every {time}"
    cheaper_saves: str = "Write the checkpoint on a background thread."
    start_saving: str = "Save checkpoints and load the latest at the start"
    resume: str = "load the latest one at the start"
    save_on_preemption: str = (
        "Set save_on_preemption, then save and leave the loop when `telemetry.should_stop` turns true"
    )
    # Validation
    rarer_validation: Callable[[ReadSetting, int, int], str] = _rarer_in_steps
    less_validation: str = "use fewer batches"
    # The rest
    set_up: str = "is done there"
    between_steps: str = "the code between steps, and a loader that is not wrapped in track()"
    time_a_suspect: str = ' Put a suspect inside `with telemetry.phase("name"):` to see its share.'
    mixed_precision: str = "bfloat16"
    compile: str = "compiling the model"


_CALLBACKS = "callbacks, loggers and the progress bar"
_SAVE_ON_PREEMPTION = 'Give TelemetryCallback save_on_preemption="FOLDER", which saves when the notice comes'

_ROWS = {
    "lightning": Wording(
        backend="torch",
        save_every="ModelCheckpoint(every_n_train_steps={steps})",
        saves_every="every_n_train_steps={steps}",
        saves_by_epoch="every_n_epochs={epochs}",
        saves_by_time="a train_time_interval of {time}",
        cheaper_saves="Save in the background with Trainer(plugins=[AsyncCheckpointIO()]).",
        start_saving='Use ModelCheckpoint(save_last=True, every_n_train_steps=N) and fit(ckpt_path="last")',
        resume='pass ckpt_path="last" to fit()',
        save_on_preemption=_SAVE_ON_PREEMPTION,
        rarer_validation=_rarer_in_lightning,
        less_validation="lower limit_val_batches",
        set_up="prepare_data(), setup() and the dataloader hooks do",
        between_steps=_CALLBACKS,
        mixed_precision='Trainer(precision="bf16-mixed")',
        compile="torch.compile",
    ),
    "keras": Wording(
        fetch_ahead="Fetch ahead, with a keras.utils.PyDataset that has workers=4 or tf.data's .prefetch().",
        group_by_length="Batch samples of like length together, as tf.data's bucket_by_sequence_length does",
        save_every="save_freq={batches}",
        saves_every="save_freq={batches}",
        saves_by_epoch='save_freq="epoch"',
        cheaper_saves="Save to a local disk, and copy the files elsewhere in the background.",
        start_saving="Use keras.callbacks.BackupAndRestore",
        resume="use keras.callbacks.BackupAndRestore",
        save_on_preemption=_SAVE_ON_PREEMPTION,
        rarer_validation=_rarer_in_keras,
        less_validation="lower validation_steps",
        between_steps=_CALLBACKS,
        mixed_precision='keras.config.set_dtype_policy("mixed_bfloat16")',
        compile="compile(jit_compile=True)",
    ),
    "transformers": Wording(
        backend="torch",
        loader="TrainingArguments",
        loader_prefix="dataloader_",
        loader_place="in TrainingArguments",
        fetch_ahead="Fetch batches ahead: raise dataloader_num_workers in TrainingArguments.",
        skip_on_resume=(
            "ignore_data_skip=True skips nothing on a resume, but changes what the model learns: it sees "
            "the epoch's first batches again."
        ),
        group_by_length=(
            "Pad each batch only to its longest sample, and set "
            'train_sampling_strategy="group_by_length" (group_by_length=True before version 5)'
        ),
        save_every='save_strategy="steps" with save_steps={steps}',
        saves_every="save_steps={steps}",
        saves_by_epoch='save_strategy="epoch"',
        cheaper_saves="Put output_dir on a local disk, and copy checkpoints elsewhere in the background.",
        start_saving='Set save_strategy="steps" and save_steps, and restart with resume_from_checkpoint=True',
        resume="pass resume_from_checkpoint=True to train()",
        save_on_preemption=_SAVE_ON_PREEMPTION,
        rarer_validation=_rarer_in_transformers,
        less_validation="give the Trainer a part of eval_dataset",
        between_steps="callbacks, the integrations in report_to, and logging_steps",
        mixed_precision="bf16=True",
        compile="torch_compile=True",
    ),
    # A plain loop under `run`, which has no `telemetry` to call.
    "torch": Wording(
        backend="torch",
        save_on_preemption="Have the script save and stop when it gets SIGTERM",
        between_steps="the code from the optimizer's step to the next fetch, such as logging",
        time_a_suspect="",
        compile="torch.compile",
    ),
}


_FOR_INFERENCE: dict[str, Any] = {
    "work": "inference",
    "outcome": "the results",
    "if_batch_grows": ", and needs more memory",
    "if_batches_regroup": "the order of the results",
    "less_device_memory": "Use smaller batches, and keep no outputs on the device.",
    "periodic_work": "a write, a metric",
}


def wording_for(framework: str, stage: str) -> Wording:
    row = next((row for name, row in _ROWS.items() if name in framework.lower()), Wording())
    return row if stage == FIT else replace(row, **_FOR_INFERENCE)
