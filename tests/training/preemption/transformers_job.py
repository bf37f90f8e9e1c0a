"""A Hugging Face job that keeps its best model, so that a skipped evaluation can change the result."""

import torch

from telemetry_callbacks.transformers import TelemetryCallback
from tests.support import transformers_jobs
from tests.training.preemption import jobs


def fit(steps, options=jobs.OPTIONS, at=jobs.stepping, on_start=jobs.nothing, *, dropout=0.0, **arguments):
    def step():
        return trainer.state.global_step

    model = transformers_jobs.tiny_model(lambda: at("step", step()), lambda: at("validation", step()))
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = dropout
    size, accumulation = 2 * jobs.ranks(), arguments.get("gradient_accumulation_steps", 1)
    data = transformers_jobs.Rows(jobs.EPOCH_STEPS * size * accumulation)
    workers, persistent = arguments.pop("workers", None), arguments.pop("persistent", False)
    if workers:
        torch.multiprocessing.set_start_method(workers, force=True)
        arguments |= {"dataloader_num_workers": 1, "dataloader_persistent_workers": persistent}
    else:
        data.on_item = lambda: at("input", step())
    if arguments.pop("early", False):
        _unrelated = jobs.loader(jobs.Numbers(range(9)), workers, persistent=True, early=True)
    hooks = transformers_jobs.Calls(
        on_train_begin=lambda state, control: at("setup", step()),
        on_evaluate=lambda state, control: jobs.note("validation", step()),
        on_log=lambda state, control: "loss" in state.log_history[-1] and jobs.note("log", step()),
        on_save=lambda state, control: at("save", step()) or jobs.note("save", step()),
        on_epoch_end=lambda state, control: jobs.note("epoch", step()),
    )
    defaults = {
        "output_dir": str(jobs.FOLDER), "max_steps": steps, "eval_strategy": "steps", "eval_steps": 5,
        "save_strategy": "steps", "save_steps": 10, "logging_strategy": "steps", "logging_steps": 5,
        "load_best_model_at_end": True, "ddp_backend": "gloo" if jobs.ranks() > 1 else None,
    }  # fmt: skip
    trainer = transformers_jobs.trainer(
        hooks,
        telemetry := TelemetryCallback(**options),
        *arguments.pop("callbacks", ()),
        model=model,
        data=data,
        evaluation=transformers_jobs.Rows(jobs.VALIDATION_BATCHES * size),
        **defaults | arguments,
    )
    on_start(telemetry)
    trainer.train(resume_from_checkpoint=jobs.latest("checkpoint-*") is not None)
    jobs.note("end", step())
    jobs.keep_weights(p.detach().numpy() for p in model.parameters())
