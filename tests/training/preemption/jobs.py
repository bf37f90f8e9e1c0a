"""What the jobs of all frameworks share, and the hand-written loop.

Each job saves on a notice and resumes from it. A step's batch follows from its number, so the final weights
do not depend on where a job was stopped. A job calls `at(place, step)` wherever it comes, which is how a test
times its notice.
"""

import hashlib
import os
import signal
import time
from pathlib import Path

import torch

from telemetry_callbacks import Telemetry

FOLDER = Path("notice")
OPTIONS = {
    "run_name": "run", "save_on_preemption": FOLDER, "log_every_n_steps": 5,
    "sinks": [], "print_summary": False, "html_report": False, "system_interval_seconds": None,
}  # fmt: skip
WITHOUT_OPTION = {**OPTIONS, "save_on_preemption": None}
EPOCH_STEPS, VALIDATION_BATCHES = 20, 3


def rank():
    if torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0)))


def ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


def nothing(*_):
    pass


def stepping(place, step):
    """Takes a little time for each step, and leaves its number where another process can read it."""
    if place == "step":
        Path(f"step-{rank()}.new").write_text(str(step))
        os.replace(f"step-{rank()}.new", f"step-{rank()}")
        time.sleep(0.02)


def signal_group():
    os.killpg(0, signal.SIGTERM)


def once(place, step, action, on_rank=0):
    """Gives an `at` that calls `action` the first time that a rank is there. None stands for all ranks."""
    pending = [action]

    def at(now, number):
        if pending and (now, number) == (place, step) and on_rank in (None, rank()):
            pending.pop()()
        stepping(now, number)

    return at


def notice_at(step, place="step", on_rank=0, then_sleep=0.0):
    return once(place, step, lambda: signal_group() or time.sleep(then_sleep), on_rank)


def batch_at(step):
    inputs = torch.randn(2, 4, generator=torch.Generator().manual_seed(1000 * step + rank()))
    return inputs, inputs.sum(1, keepdim=True)


class Numbers(torch.utils.data.Dataset):
    """Gives its numbers, and tells `at` of each fetch that the training process makes itself."""

    def __init__(self, numbers, at=nothing, step=None):
        self.numbers, self.at, self.step = numbers, at, step

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info() is None:
            self.at("input", self.step() if self.step else self.numbers[index])
        return torch.tensor(self.numbers[index])


def loader(dataset, workers=None, persistent=False, early=False, **options):
    """`workers` is a start method. `early` looks at a batch now, so that persistent workers exist already."""
    if workers:
        options |= {"num_workers": 1, "multiprocessing_context": workers, "persistent_workers": persistent}
    batches = torch.utils.data.DataLoader(dataset, **{"batch_size": None} | options)
    if early:
        next(iter(batches))
    return batches


def latest(pattern):
    return max(FOLDER.glob(pattern), key=lambda path: (len(path.name), path.name), default=None)


def note(event, step):
    """Keeps a list, across attempts, of what an unbroken run does once."""
    if rank() == 0:
        with open("events", "a") as file:
            file.write(f"{event} {step}\n")


def keep_weights(arrays):
    if rank() == 0:
        Path("weights").write_text(hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest())


def loop(steps, options=OPTIONS, at=stepping, on_start=nothing, **loading):
    if ranks() > 1:
        torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    saved = torch.load(path) if (path := latest("*.pt")) else {"step": 0, "model": model.state_dict()}
    model.load_state_dict(saved["model"])
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranks() > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    numbers = loader(Numbers(range(saved["step"], steps), at), **loading)

    def save(step, owes_validation=False):
        if rank() == 0:
            at("last save", step)
            FOLDER.mkdir(exist_ok=True)
            state = {"step": step, "model": model.state_dict(), "owes_validation": owes_validation}
            torch.save(state, FOLDER / f"{step}.pt")

    def stop_if_told(step, owes_validation):
        if telemetry.should_stop:
            with telemetry.phase("checkpoint_save"):
                save(step, owes_validation)
            raise SystemExit(143)

    def validate(step):
        with telemetry.phase("evaluation"):
            for _ in range(VALIDATION_BATCHES):
                stop_if_told(step, True)
                at("validation", step)
        note("validation", step)

    with Telemetry(**options) as telemetry:
        on_start(telemetry)
        at("setup", saved["step"])
        if saved.get("owes_validation"):
            validate(saved["step"])
        for step in map(int, telemetry.track(numbers, save=save)):
            with telemetry.step(step):
                at("step", step)
                inputs, targets = batch_at(step)
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(wrapped(inputs), targets).backward()
                optimizer.step()
            if (step + 1) % 5 == 0:
                validate(step + 1)
            stop_if_told(step + 1, False)
    keep_weights(p.detach().numpy() for p in model.parameters())
