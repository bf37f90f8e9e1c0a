"""The interface that adapters drive: its size, and the whole adapter in its docstring."""

import ast
import inspect
import textwrap
from pathlib import Path

import pytest

import telemetry_callbacks
from telemetry_callbacks import Telemetry, _training, load_report
from telemetry_callbacks._core.categories import CHECKPOINT_SAVE
from telemetry_callbacks._training import Training
from telemetry_callbacks._training.telemetry import open_training
from tests.support.accounting import quiet

PACKAGE = Path(telemetry_callbacks.__file__).parent


class ToyTrainer:
    """A framework with three hooks. A fetch takes 1 s, a step 3 s, and the save after five steps 2 s."""

    def __init__(self, clock, callback, fails_at=None):
        self.clock, self.callbacks, self.step, self.fails_at = clock, [callback], 0, fails_at

    def next_batch(self):
        self.clock.sleep(1)
        return [0.0] * 4

    def train_on(self, batch):
        self.clock.sleep(3)
        if self.step == self.fails_at:
            raise ArithmeticError
        self.step += 1
        return 0.5

    def save(self):
        self.clock.sleep(2)

    def fit(self):
        (callback,) = self.callbacks
        callback.on_fit_start(self)
        try:
            while self.step < 5:
                callback.around_step(self, self.train_on, self.next_batch())
            self.save()
        except ArithmeticError as error:
            callback.on_fit_end(self, error)
        else:
            callback.on_fit_end(self, None)


@pytest.fixture
def example():
    text = inspect.getdoc(Training)
    names = {**vars(_training), "CHECKPOINT_SAVE": CHECKPOINT_SAVE}
    names |= {"Telemetry": Telemetry, "open_training": open_training}
    exec(textwrap.dedent(text[text.index("    class TelemetryCallback") :]), names)
    return names["TelemetryCallback"]


def test_the_example_adapter_accounts_for_a_fit(clock, example):
    trainer = ToyTrainer(clock, callback := example(**quiet()))
    trainer.fit()
    report = load_report(callback.run_dir).to_dict()
    spent = {name: seconds for name, seconds in report["seconds"].items() if seconds}
    assert spent == pytest.approx({"productive": 15, "data_loading": 5, "checkpoint_save": 2})
    assert (report["status"], report["attempts"][0]["end_step"]) == ("completed", 5)
    assert not vars(trainer).keys() & {"next_batch", "save"}


def test_the_example_adapter_tells_of_a_failure_and_can_be_disabled(clock, example):
    ToyTrainer(clock, callback := example(**quiet()), fails_at=3).fit()
    (attempt,) = load_report(callback.run_dir).to_dict()["attempts"]
    assert (attempt["status"], attempt["end_step"]) == ("failed", 3)
    ToyTrainer(clock, example(enabled=False, log_dir="nowhere")).fit()
    assert not Path("nowhere").exists()


def test_training_has_twelve_public_members():
    with Telemetry(**quiet()) as telemetry:
        members = {name for name in dir(telemetry._training) if not name.startswith("_")}
    assert len(members) == 12, members


def test_adapters_only_read_the_progress():
    owners = {PACKAGE / "_training" / name for name in ("training.py", "windows.py")}
    written = [
        f"{path.name}: {ast.unparse(node)}"
        for path in set(PACKAGE.rglob("*.py")) - owners
        if "_training" in (source := path.read_text()) or path.parent.name == "_training"
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value).endswith("progress")
    ]
    assert not written
