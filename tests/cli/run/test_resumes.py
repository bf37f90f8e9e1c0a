"""Restarts of a plain torch script, which tells `run` nothing of its step. A step takes 1 s."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from telemetry_callbacks._cli.run.options import variable_for
from tests.support.accounting import report, spent
from tests.support.loops import Crash, new_process

SGD, ADAM = torch.optim.SGD, torch.optim.Adam


class SlowToLoad:
    def __reduce__(self):
        return wait_for_the_disk, ()


def wait_for_the_disk():
    Script.clock.sleep(7)


class Script:
    """Each call of `attempt` stands for one process."""

    clock = None

    def __init__(self, taps):
        self.taps = taps

    def attempt(self, steps, kind=SGD, *, resume=None, save=None, scales=False, dies=True):
        new_process(self.clock)
        self.taps._has_loaded = False
        model, scaler = torch.nn.Linear(2, 1), torch.amp.GradScaler("cpu", init_scale=4, enabled=scales)
        state = resume() if resume else {"step": 0}
        optimizer = kind(model.parameters(), lr=0.01)
        for part, name in ((model, "model"), (optimizer, "optimizer")):
            if name in state:
                part.load_state_dict(state[name])
        for step, batch in zip(
            range(state["step"] + 1, steps + 1), DataLoader(torch.ones(99, 2)), strict=False
        ):
            self.clock.sleep(1)
            optimizer.zero_grad()
            scaler.scale(model(batch).square().mean() * (torch.inf if scales and step < 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            if step % 5 == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                (save or torch.save)({**state, "slow": SlowToLoad()}, f"{step}.pt")
        self.taps._loop.close(Crash() if dies else None)
        with self.taps.paused():
            self.clock.sleep(30)


@pytest.fixture
def script(clock, under_run, monkeypatch):
    monkeypatch.setattr(Script, "clock", clock)
    return Script(under_run.taps)


def loading(step):
    return lambda: torch.load(f"{step}.pt", weights_only=False)


def save_unseen(state, path):
    Path(path).write_bytes(pickle.dumps(state))


def load_unseen():
    return pickle.loads(Path("10.pt").read_bytes())


def attempts(name="run"):
    return [(each["start_step"], each["end_step"]) for each in report(name)["attempts"]]


@pytest.mark.parametrize(("kind", "scales"), [(SGD, False), (SGD, True), (ADAM, False), (ADAM, True)])
def test_a_resume_loses_the_steps_since_its_save(script, kind, scales):
    script.attempt(13, kind, scales=scales)
    script.attempt(18, kind, resume=loading(10), scales=scales)
    script.attempt(20, kind, resume=loading(5), scales=scales, dies=False)
    assert attempts() == [(0, 13), (10, 18), (5, 20)]
    seconds = spent()
    assert (seconds["productive"], seconds["lost_progress"], seconds["checkpoint_restore"]) == (20, 16, 14)
    assert report()["disruption_cost_seconds"] == pytest.approx(16 + 14 + 2 * 30)


def test_an_unnamed_resume_joins_the_run_that_saved_its_weights(script, monkeypatch):
    monkeypatch.delenv(variable_for("run_name"))
    script.attempt(13)
    script.attempt(15, resume=loading(10), dies=False)
    [folder] = Path("telemetry").iterdir()
    assert attempts(folder.name) == [(0, 13), (10, 15)]
    monkeypatch.setattr("sys.argv", ["fine_tune.py"])
    script.attempt(18, resume=loading(15), dies=False)
    [other] = set(Path("telemetry").iterdir()) - {folder}
    assert attempts(other.name) == [(0, 3)]


def test_tuning_from_earlier_weights_takes_nothing_from_a_completed_run(script, monkeypatch):
    monkeypatch.delenv(variable_for("run_name"))
    script.attempt(20, dies=False)
    [folder] = Path("telemetry").iterdir()
    script.attempt(8, resume=loading(5), dies=False)
    assert (attempts(folder.name), attempts(f"{folder.name}-branch")) == ([(0, 20)], [(5, 8)])


def test_a_start_from_scratch_loses_everything(script):
    script.attempt(7)
    script.attempt(9, dies=False)
    assert (attempts(), spent()["lost_progress"]) == ([(0, 7), (0, 9)], 7)


def test_a_second_start_from_pretrained_weights_loses_everything(script):
    torch.save({"model": torch.nn.Linear(2, 1).state_dict(), "step": 0}, "0.pt")
    script.attempt(4, resume=loading(0))
    script.attempt(9, resume=loading(0), dies=False)
    assert (attempts(), spent()["lost_progress"]) == ([(0, 4), (0, 9)], 4)


def test_after_a_save_that_is_not_seen_the_optimizer_tells_the_step(script):
    script.attempt(13, ADAM, save=save_unseen)
    script.attempt(15, ADAM, resume=load_unseen, dies=False)
    assert (attempts(), spent()["lost_progress"]) == ([(0, 13), (10, 15)], 3)


@pytest.mark.parametrize(("kind", "scales"), [(SGD, False), (ADAM, True)])
def test_where_nothing_tells_the_step_no_work_is_called_lost(script, kind, scales):
    script.attempt(13, kind, save=save_unseen, scales=scales)
    script.attempt(17, kind, resume=load_unseen, scales=scales)
    script.attempt(20, kind, resume=loading(15), scales=scales, dies=False)
    figures = report()
    assert (attempts(), spent()["lost_progress"]) == ([(0, 13), (0, 7), (5, 10)], 2)
    assert figures["disruption_cost_seconds"] is None
    assert any("could not tell the step" in note for note in figures["notes"])


def test_a_load_of_anything_else_is_no_restore(script):
    torch.save({"step": 0, "weight": torch.ones(3), "slow": SlowToLoad()}, "0.pt")
    script.attempt(4, resume=loading(0), dies=False)
    assert "checkpoint_restore" not in spent()
