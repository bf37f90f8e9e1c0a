"""Plain torch, Accelerate and Fabric loops as people write them, on the scripted clock.

A batch has 4 samples and takes 1 s to fetch. Its forward pass takes 2 s, and its backward pass 1 s.
"""

import copy
import gc
import itertools
import pickle
import random
import time
import types
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning.fabric import Fabric
from safetensors import torch as safetensors
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._session.process import Process
from telemetry_callbacks._training.torch_loop import TorchLoop
from telemetry_callbacks._training.torch_passes import Passes
from tests.support.accounting import exactly, report, spent


class Script:
    """The parts of a training script."""

    def __init__(self, clock, attachments):
        self.clock, self.end = clock, attachments.taps.stop
        self.model = torch.nn.Linear(2, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def loader(self, batches, **options):
        def collate(rows):
            self.clock.sleep(1)
            return torch.ones(len(rows), 2)

        return DataLoader(range(4 * batches), batch_size=4, collate_fn=collate, **options)

    def forward(self, batch):
        self.clock.sleep(2)
        loss = self.model(batch).mean() * 0 + 0.5
        if loss.requires_grad:
            loss.register_hook(lambda _: self.clock.sleep(1))
        return loss

    def train_on(self, batch, optimizer=None):
        optimizer = optimizer or self.optimizer
        optimizer.zero_grad()
        self.forward(batch).backward()
        optimizer.step()

    def evaluate(self, batches):
        for batch in batches:
            with torch.no_grad():
                self.forward(batch)

    def slow_state(self):
        clock = self.clock

        class Slow:
            def __reduce__(self):
                clock.sleep(5)
                return dict, ()

        return Slow()

    def counts(self):
        """Ends the script, and gives its steps and samples."""
        self.end()
        figures = report()
        return figures["attempts"][-1]["end_step"], figures["throughput"]["samples"]


@pytest.fixture
def script(clock, under_run):
    return Script(clock, under_run)


def noted(words):
    return any(words in note for note in report()["notes"])


def evaluate_inside_no_grad(script, loader):
    with torch.no_grad():
        for batch in loader:
            script.forward(batch)


def evaluate_in_inference_mode(script, loader):
    torch.inference_mode()(script.evaluate)(loader)


def evaluate_with_gradients_on(script, loader):
    for batch in loader:
        script.forward(batch)


def evaluate_a_part(script, loader):
    script.evaluate(itertools.islice(script.loader(50), len(loader)))


@pytest.mark.parametrize("batches", [2, 6])  # the longer is known for what it is before it ends
@pytest.mark.parametrize(
    "evaluate",
    [
        evaluate_inside_no_grad,
        evaluate_in_inference_mode,
        Script.evaluate,
        evaluate_with_gradients_on,
        evaluate_a_part,
    ],
)
def test_each_second_of_two_epochs_lands_where_it_belongs(script, clock, evaluate, batches):
    training, validation = script.loader(5), script.loader(batches)
    for _ in range(2):
        for batch in training:
            script.train_on(batch)
            clock.sleep(0.25)
        evaluate(script, validation)
        torch.save(script.slow_state(), "model.pt")
    assert script.counts() == (10, 40)
    assert spent() == exactly(
        productive=30, data_loading=10, other=2.5, evaluation=6 * batches, checkpoint_save=10
    )
    figures = report()
    assert (figures["checkpoints"]["saves"], figures["checkpoints"]["last_step"]) == (2, 10)
    assert (figures["status"], figures["model"]["last_loss"]) == ("completed", 0.5)


@pytest.mark.parametrize("evaluate", [evaluate_inside_no_grad, Script.evaluate, evaluate_a_part])
@pytest.mark.parametrize("before_the_step", [False, True])
def test_an_evaluation_inside_an_epoch(script, evaluate, before_the_step):
    for step, batch in enumerate(script.loader(9)):
        if step % 3 == 0 and before_the_step:
            evaluate(script, script.loader(2))
        script.train_on(batch)
        if step % 3 == 0 and not before_the_step:
            evaluate(script, script.loader(2))
    assert script.counts() == (9, 36)
    assert spent() == exactly(productive=27, data_loading=9, evaluation=18)


@pytest.mark.parametrize("batches", [2, 6])
@pytest.mark.parametrize("evaluate", [evaluate_inside_no_grad, Script.evaluate])
@pytest.mark.parametrize("saves", [False, True])
def test_an_evaluation_ends_with_its_last_batch_though_its_iterator_is_kept(
    script, clock, evaluate, batches, saves
):
    kept = []  # as a loader with persistent workers keeps its own

    def some():
        kept.append(iter(script.loader(50)))
        yield from itertools.islice(kept[-1], batches)

    for _ in range(2):
        for batch in script.loader(5):
            script.train_on(batch)
        evaluate(script, some())
        clock.sleep(20)
        if saves:
            torch.save(script.slow_state(), "model.pt")
    assert script.counts() == (10, 40)
    # Where the last batch ended is an estimate, which is too long by one fetch.
    assert spent()["evaluation"] == 2 * (3 * batches + 1)
    assert (spent()["other"], spent()["productive"]) == (2 * 19, 30)


@pytest.mark.parametrize(
    ("scale", "whole"),
    [
        (lambda loss: loss / 3, 0.5),
        (lambda loss: loss * (1 / 3), 0.5),
        (lambda loss: loss.div_(3), 0.5),
        (lambda loss: loss, 0.5),
        (lambda loss: loss / 4, 0.125),  # by the size of the batch
    ],
)
def test_a_loss_that_is_divided_for_accumulation_is_logged_whole(script, scale, whole):
    for index, batch in enumerate(script.loader(11), 1):
        scale(script.forward(batch)).backward()
        if index % 3 == 0 or index == 11:
            script.optimizer.step()
    assert script.counts() == (4, 44)
    assert report()["model"]["last_loss"] == pytest.approx(whole)


@pytest.mark.parametrize(("divisor", "flushes", "whole"), [(4, False, 0.5), (4, True, 0.5), (2, True, 0.25)])
def test_an_epochs_odd_step_does_not_change_how_the_loss_is_read(script, divisor, flushes, whole):
    """Two batches are left over. They join the next step, or make one of their own."""
    for _ in range(4):
        for index, batch in enumerate(script.loader(102), 1):
            (script.forward(batch) / divisor).backward()
            if index % 4 == 0 or (flushes and index == 102):
                script.optimizer.step()
    script.end()
    assert report()["model"]["last_loss"] == pytest.approx(whole)


def test_a_mean_of_two_losses_is_left_alone_where_accelerate_divides(script):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    try:
        script.model, optimizer, loader = accelerator.prepare(
            script.model, script.optimizer, script.loader(8)
        )
        for batch in loader:
            with accelerator.accumulate(script.model):
                accelerator.backward((script.forward(batch) + script.forward(batch)) / 2)
                optimizer.step()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert script.counts() == (4, 32) and report()["model"]["last_loss"] == 0.5


@pytest.mark.parametrize(
    ("saved", "is_checkpoint"),
    [
        (lambda model, batch: model(batch).mean().detach(), False),
        (lambda model, batch: {"step": 3, "outputs": [model(batch).detach()], "losses": [0.5] * 99}, False),
        (lambda model, batch: [each.data for each in model.parameters()], True),
        (lambda model, batch: {"step": 3, "adapter": {"lora_A": model.weight.clone()}}, True),
        (lambda model, batch: types.SimpleNamespace(state=model.state_dict()), True),
    ],
)
def test_a_save_of_losses_or_outputs_is_no_checkpoint(script, saved, is_checkpoint):
    class SlowDisk:
        def __fspath__(self):
            script.clock.sleep(1)
            return "saved.pt"

    for batch in script.loader(6):
        script.train_on(batch)
        torch.save(saved(script.model, batch), SlowDisk())
    assert script.counts() == (6, 24)
    assert report()["checkpoints"]["last_step"] == (6 if is_checkpoint else None)
    assert ("checkpoint_save" in spent()) is is_checkpoint


def test_an_evaluations_batches_leave_no_mark_on_the_counts(script, monkeypatch):
    monkeypatch.setenv("TELEMETRY_SET_FLOPS_PER_BATCH", "auto")
    odd = DataLoader(range(6), 2, collate_fn=lambda rows: torch.ones(7, 2))
    script.evaluate(odd)
    for step, batch in enumerate(script.loader(6)):
        script.train_on(batch)
        if step % 3 == 2:
            script.evaluate(odd)
    assert script.counts() == (6, 24)
    assert report()["throughput"]["guessed"] == []
    assert not noted("samples_per_batch") and not noted("FLOPs were not counted")


def test_a_hang_at_the_start_of_a_pass_is_placed_in_the_loader(script, caplog, monkeypatch):
    monkeypatch.setenv("TELEMETRY_SET_HANG_TIMEOUT_SECONDS", "1")

    def stuck(rows):
        deadline = time.monotonic() + 10
        while "at step 3" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.1)
        return torch.ones(4, 2)

    for batch in itertools.chain(script.loader(3), DataLoader(range(4), 4, collate_fn=stuck)):
        script.train_on(batch)
    assert "at step 3 in data_loading" in caplog.text


def test_the_training_loader_is_evaluated_on_first(script):
    loader = script.loader(4)
    script.evaluate(loader)
    for batch in loader:
        script.train_on(batch)
    script.evaluate(loader)
    assert script.counts() == (4, 16)
    assert spent() == exactly(productive=12, data_loading=4, evaluation=24)


def test_a_batch_that_is_only_looked_at_or_left_by_break_is_not_trained_on(script, clock):
    loader = script.loader(9)
    next(iter(loader))
    clock.sleep(7)
    for step, batch in enumerate(loader):
        if step == 5:
            break
        script.train_on(batch)
    clock.sleep(20)
    assert script.counts() == (5, 20)
    assert spent() == exactly(productive=15, data_loading=6, training_preparation=8, other=20)
    assert "other" not in [finding["category"] for finding in report()["findings"]]


def test_accumulation(script):
    for index, batch in enumerate(script.loader(12), 1):
        script.forward(batch).backward()
        if index % 3 == 0:
            script.optimizer.step()
    assert script.counts() == (4, 48)
    assert spent() == exactly(productive=36, data_loading=12)


@pytest.mark.parametrize("batches", [10, 2])
def test_the_batches_of_a_step_are_fetched_first(script, batches):
    for _ in range(2):
        iterator = iter(script.loader(batches))
        while group := list(itertools.islice(iterator, 3)):
            for batch in group:
                script.forward(batch).backward()
            script.optimizer.step()
    assert script.counts() == (2 * -(-batches // 3), 8 * batches)
    assert not noted("took no batch")


def test_two_loaders_feed_each_step(script):
    for first, second in zip(script.loader(7), script.loader(6), strict=False):
        script.train_on(torch.cat([first, second]))
    for first, second in zip(script.loader(6), script.loader(6), strict=False):
        script.train_on(torch.cat([first, second]))
    assert script.counts() == (12, 96)


def test_a_new_iterator_for_each_step(script):
    loader = script.loader(3)
    for _ in range(6):
        script.train_on(next(iter(loader)))
    assert script.counts() == (6, 24)
    assert spent() == exactly(productive=18, data_loading=6)


def test_batches_that_are_passed_over_as_bad_are_no_samples(script):
    for index, batch in enumerate(script.loader(20)):
        if index not in (7, 12, 13):
            script.train_on(batch)
    assert script.counts() == (17, 68) and noted("skipped")


def test_batches_that_a_resumed_script_skips_are_no_samples(script):
    optimizer = torch.optim.SGD(script.model.parameters(), lr=0.1, momentum=0.9)
    optimizer.state[script.model.bias]["momentum_buffer"] = torch.zeros(1)
    for batch in itertools.islice(script.loader(9), 4, None):
        script.train_on(batch, optimizer)
    assert script.counts() == (5, 20)


@pytest.mark.parametrize("every", [1, 3])
def test_two_optimizers_make_one_step(script, clock, every):
    second = torch.optim.Adam(script.model.parameters())
    for step, batch in enumerate(script.loader(9)):
        script.train_on(batch)
        if step % every == 0:
            script.train_on(batch, second)
    assert script.counts() == (9, 36)
    assert spent().keys() <= {"productive", "data_loading", "compilation"}
    assert spent()["data_loading"] == 9


def test_a_step_that_the_scaler_skips_counts_and_the_loss_is_unscaled(script):
    scaler = torch.amp.GradScaler("cpu")
    for step, batch in enumerate(script.loader(6)):
        script.optimizer.zero_grad()
        scaler.scale(script.forward(batch)).backward()
        if step in (0, 3):
            script.model.bias.grad.fill_(torch.inf)
        scaler.step(script.optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**14
    assert script.counts() == (6, 24)
    assert (report()["model"]["last_loss"], spent()) == (0.5, exactly(productive=18, data_loading=6))


def test_a_closure_a_wrapping_optimizer_and_recomputation_make_one_step_each(script):
    class Wrapping(torch.optim.Optimizer):
        def step(self):
            script.optimizer.step()

    lbfgs, wrapping = torch.optim.LBFGS(script.model.parameters()), Wrapping(script.model.parameters(), {})
    for batch in script.loader(3):

        def closure(batch=batch):
            lbfgs.zero_grad()
            loss = checkpoint(script.model, batch.requires_grad_(), use_reentrant=True).square().mean()
            loss.backward()
            return loss

        lbfgs.step(closure)
    for batch in script.loader(4):
        script.train_on(batch, wrapping)
    assert script.counts() == (7, 28)


def test_a_loop_with_no_loader_says_what_it_cannot_see(script, clock):
    for step in range(1, 9):
        script.train_on(torch.ones(4, 2))
        if step == 4:
            script.evaluate(script.loader(2))
            torch.save(script.slow_state(), "model.pt")
    clock.sleep(30)
    assert script.counts() == (8, None)
    # The first forward pass comes before anything shows that this is training.
    assert spent() == exactly(productive=22, evaluation=6, checkpoint_save=5, other=30)
    assert noted("took no batch from a DataLoader")
    text = " ".join(str(load_report("telemetry/run")).split())
    assert "Goodput at most" in text and "a wait for input counts as productive" in text


def test_batches_that_are_used_again_from_memory_give_no_wrong_count(script):
    for batch in itertools.islice(itertools.cycle(script.loader(3)), 12):
        script.train_on(batch)
    assert script.counts() == (12, None)


@pytest.mark.parametrize("seed", range(12))
def test_random_scripts(script, clock, seed):
    dice = random.Random(seed)
    accumulation, steps, epochs = dice.randint(1, 3), dice.randint(3, 5), dice.randint(1, 3)
    scaler = torch.amp.GradScaler("cpu", enabled=dice.random() < 0.5)
    planted = {"evaluation": 0, "checkpoint_save": 0}
    for _ in range(epochs):
        for index, batch in enumerate(script.loader(steps * accumulation), 1):
            scaler.scale(script.forward(batch)).backward()
            if index % accumulation == 0:
                scaler.step(script.optimizer)
                scaler.update()
            if dice.random() < 0.2:
                evaluate = dice.choice([evaluate_inside_no_grad, Script.evaluate, evaluate_a_part])
                evaluate(script, script.loader(length := dice.randint(2, 5)))
                planted["evaluation"] += 3 * length
            if dice.random() < 0.2:
                torch.save(script.slow_state(), "model.pt")
                planted["checkpoint_save"] += 5
    batches = epochs * steps * accumulation
    assert script.counts() == (epochs * steps, 4 * batches)
    planted |= {"productive": 3 * batches, "data_loading": batches}
    assert spent() == exactly(**{name: seconds for name, seconds in planted.items() if seconds})


def test_accelerate(script):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    try:
        script.model, optimizer, training, validation = accelerator.prepare(
            script.model, script.optimizer, script.loader(8), script.loader(3)
        )
        accelerator.register_save_state_pre_hook(lambda *_: script.clock.sleep(5))
        accelerator.register_load_state_pre_hook(lambda *_: script.clock.sleep(4))
        for _ in range(2):
            for batch in training:
                with accelerator.accumulate(script.model):
                    accelerator.backward(script.forward(batch))
                    optimizer.step()
                    optimizer.zero_grad()
            script.evaluate(validation)
            accelerator.save_state("state")
        accelerator.load_state("state")
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert script.counts() == (8, 64)
    assert spent() == exactly(
        productive=48, data_loading=16, evaluation=18, checkpoint_save=10, checkpoint_restore=4
    )
    assert (report()["model"]["last_loss"], report()["checkpoints"]["saves"]) == (0.5, 2)


def test_fabric(script):
    fabric = Fabric(accelerator="cpu")
    script.model, optimizer = fabric.setup(script.model, script.optimizer)
    training, validation = fabric.setup_dataloaders(script.loader(5), script.loader(2))
    for batch in training:
        fabric.backward(script.forward(batch))
        optimizer.step()
    script.evaluate(validation)
    fabric.save("state.ckpt", {"slow": script.slow_state()})
    assert script.counts() == (5, 20)
    assert spent() == exactly(productive=15, data_loading=5, evaluation=6, checkpoint_save=5)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_usual_calls_are_saves_and_a_pickle_is_none(script, clock, monkeypatch):
    state = script.model.state_dict()
    saves = [
        lambda: safetensors.save_file(state, "model.safetensors"),
        lambda: dcp.save(state, checkpoint_id="shards"),
        lambda: torch.save(state, Path("model.pt")),
        lambda: pickle.dumps(state),
    ]
    for batch, save in zip(script.loader(4), saves, strict=True):
        script.train_on(batch)
        save()
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save
    assert script.counts() == (4, 16)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (TorchLoop, "__init__"),
        (TorchLoop, "_begin"),
        (TorchLoop, "_end_batch"),
        (Passes, "before_fetch"),
        (Passes, "add_batch"),
        (Passes, "end_pass"),
    ],
)
def test_a_fault_of_ours_does_not_reach_training(clock, request, monkeypatch, caplog, owner, name):
    monkeypatch.delenv("TELEMETRY_CALLBACKS_STRICT")
    monkeypatch.setattr(owner, name, lambda *_, **__: 1 / 0)
    script, began = Script(clock, request.getfixturevalue("under_run")), clock.ns
    for batch in script.loader(3):
        script.train_on(batch)
    script.evaluate(script.loader(2))
    torch.save(script.slow_state(), "model.pt")
    script.end()
    assert clock.ns - began == 23e9 and "ZeroDivisionError" in caplog.text
    assert not Process.live


def test_a_script_that_only_predicts_leaves_nothing(script):
    script.evaluate(script.loader(3))
    torch.save(script.model.state_dict(), "model.pt")
    script.end()
    assert not list(Path().rglob("*.jsonl"))


def test_the_scripts_own_telemetry_is_the_only_one(script):
    with Telemetry(run_name="mine") as telemetry:
        for step, batch in enumerate(telemetry.track(script.loader(3))):
            with telemetry.step(step):
                script.train_on(batch)
    assert [path.name for path in Path("telemetry").iterdir()] == ["mine"]
    assert spent("mine") == exactly(productive=9, data_loading=3)
    assert not Path("telemetry/mine/report.html").exists()  # an option of `run` that the script left open


def test_nothing_of_the_scripts_is_kept_alive_and_errors_pass_through(script):
    optimizer, loader = copy.deepcopy(script.optimizer), script.loader(3)
    for batch in loader:
        script.train_on(batch, optimizer)
    with pytest.raises(ZeroDivisionError):
        next(iter(DataLoader([1], collate_fn=lambda _: 1 / 0)))
    gc.disable()
    try:
        references = list(map(weakref.ref, (optimizer, loader, batch)))
        del optimizer, loader, batch
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
    assert script.counts() == (3, 12)
