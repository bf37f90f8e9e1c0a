"""Jobs that save on a notice and resume from it, in each framework. They run in forks of one process.

Each step's batch follows from its number, so the final weights do not depend on where a job was stopped.
"""

import faulthandler
import hashlib
import os
import signal
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet
from tests.support.forking import exit_code, fork
from tests.support.processes import free_port

FOLDER = Path("notice")
OPTIONS = quiet(save_on_preemption=FOLDER, log_every_n_steps=5)
STEP_SECONDS = 0.02


def rank():
    return int(os.environ.get("RANK", 0))


def in_step(step, on_step):
    """Leaves the step's number where the sender of the notice can read it."""
    Path(f"step-{rank()}.new").write_text(str(step))
    os.replace(f"step-{rank()}.new", f"step-{rank()}")
    on_step(step)
    time.sleep(STEP_SECONDS)


def nothing(*_):
    pass


def batch_at(step):
    inputs = torch.randn(2, 4, generator=torch.Generator().manual_seed(1000 * step + rank()))
    return inputs, inputs.sum(1, keepdim=True)


def latest(pattern):
    return max(FOLDER.glob(pattern), key=lambda path: (len(path.name), path.name), default=None)


def keep_weights(arrays):
    Path(f"weights-{rank()}").write_text(hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest())


def loop(steps, options=OPTIONS, on_step=nothing, workers=0, context=None):
    if ranks := int(os.environ.get("WORLD_SIZE", 1)) > 1:
        torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    saved = torch.load(path) if (path := latest("*.pt")) else {"step": 0, "model": model.state_dict()}
    model.load_state_dict(saved["model"])
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranks else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    numbers = DataLoader(
        range(saved["step"], steps), None, num_workers=workers, multiprocessing_context=context
    )
    with Telemetry(**options) as telemetry:
        for step in telemetry.track(numbers):
            with telemetry.step(step):
                in_step(step, on_step)
                inputs, targets = batch_at(step)
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(wrapped(inputs), targets).backward()
                optimizer.step()
            if telemetry.should_stop:
                with telemetry.phase("checkpoint_save"):
                    if rank() == 0:
                        FOLDER.mkdir(exist_ok=True)
                        torch.save({"step": step + 1, "model": model.state_dict()}, FOLDER / f"{step + 1}.pt")
                raise SystemExit(143)
    keep_weights(p.detach().numpy() for p in model.parameters())


def lightning(steps, options=OPTIONS, on_step=nothing, workers=0, on_save=nothing, **arguments):
    from telemetry_callbacks.lightning import TelemetryCallback
    from tests.support.lightning_jobs import Model, SlowDisk, loader, trainer

    class Module(Model):
        def training_step(self, batch, batch_idx):
            in_step(self.global_step, on_step)
            return self.loss(batch_at(self.global_step))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    torch.manual_seed(0)
    model, ranks = Module(), int(os.environ.get("WORLD_SIZE", 1))
    trainer(
        TelemetryCallback(**options),
        max_steps=steps,
        max_epochs=-1,
        plugins=[SlowDisk(on_save)],
        **({"strategy": "ddp", "devices": ranks} if ranks > 1 else {}) | arguments,
    ).fit(model, loader(14, num_workers=workers), ckpt_path=latest("*.ckpt"))
    keep_weights(p.detach().numpy() for p in model.parameters())


def transformers(steps, options=OPTIONS, on_step=nothing, workers=0, **arguments):
    from telemetry_callbacks.transformers import TelemetryCallback
    from tests.support import transformers_jobs as jobs

    stepping = jobs.Calls(on_step_begin=lambda state, control: in_step(state.global_step, on_step))
    model = jobs.tiny_model()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0  # the Trainer's resume does not restore the random state exactly
    backend = {"ddp_backend": "gloo"} if int(os.environ.get("WORLD_SIZE", 1)) > 1 else {}
    saved = latest("checkpoint-*")
    jobs.trainer(
        stepping,
        TelemetryCallback(**options),
        model=model,
        max_steps=steps,
        dataloader_num_workers=workers,
        **backend,
        **arguments,
    ).train(resume_from_checkpoint=saved and str(saved))
    keep_weights(p.detach().numpy() for p in model.parameters())


def keras(steps, options=OPTIONS, on_step=nothing, workers=0):
    import keras

    from telemetry_callbacks.keras import TelemetryCallback

    keras.utils.set_random_seed(0)
    if path := latest("*.keras"):
        model = keras.saving.load_model(path)
    else:
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("adam", "mse")
    first = int(model.optimizer.iterations.numpy())
    global Batches  # so that its pool can pickle it

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return steps - first

        def __getitem__(self, index):
            return tuple(part.numpy() for part in batch_at(first + index))

    stepping = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda n, logs: in_step(first + n, on_step)
    )
    if first < steps:
        data = Batches(workers=2, use_multiprocessing=True) if workers else Batches()
        model.fit(data, shuffle=False, verbose=0, callbacks=[stepping, TelemetryCallback(**options)])
    keep_weights(model.get_weights())


def start(job, ranks, *args, **options):
    """Gives the pids. Each rank leads a process group, as under torchrun."""
    port = free_port()

    def run(number):
        os.setsid()
        log = os.open(f"log-{number}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.register(signal.SIGQUIT, log, chain=True)
        if ranks > 1:
            place = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": ranks, "MASTER_PORT": port}
            place |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": ranks}
            os.environ.update({name: str(value) for name, value in place.items()})
        job(*args, **options)

    for path in Path().glob("step-*"):
        path.unlink()
    return [fork(run, number) for number in range(ranks)]


def steps_begun(ranks):
    """By rank; None before its first."""
    paths = [Path(f"step-{number}") for number in range(ranks)]
    return [int(path.read_text()) + 1 if path.exists() else None for path in paths]


def await_step(pids, least=0):
    deadline = time.monotonic() + 120
    while not all(step is not None and step > least for step in steps_begun(len(pids))):
        assert time.monotonic() < deadline, logs()
        assert not os.waitid(os.P_PID, pids[0], os.WEXITED | os.WNOHANG | os.WNOWAIT), logs()
        time.sleep(0.005)


def exit_codes(pids):
    return [exit_code(pid, 60) for pid in pids]


def logs():
    return "\n".join(path.read_text()[-3000:] for path in sorted(Path().glob("log-*")))


def notice_at(step, on_rank=0, number=signal.SIGTERM):
    return lambda now: (now, rank()) == (step, on_rank) and os.killpg(0, number)
