"""A resume by `load_model` or `load_weights`, whose files have no room for the run's name."""

import os

import keras
import pytest

from telemetry_callbacks import load_report
from telemetry_callbacks.keras import TelemetryCallback
from tests.support.accounting import quiet


def train(model, *callbacks, **options):
    telemetry = TelemetryCallback(**quiet(run_name=None))
    data = keras.ops.ones((8, 4)), keras.ops.ones((8, 1))
    model.fit(*data, batch_size=2, verbose=0, callbacks=[*callbacks, telemetry], **options)
    return telemetry.run_dir


def new_model(seed):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(optimizer="sgd", loss="mse")
    return model


@pytest.mark.parametrize("suffix", ["keras", "weights.h5"])
def test_an_unnamed_resume_goes_on_with_the_run_that_saved_its_weights(suffix):
    only_weights = suffix != "keras"
    runs = []
    for seed in (0, 1):
        path = f"saves-{seed}/{{epoch}}.{suffix}"
        saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=only_weights)
        runs.append(train(new_model(seed), saver, epochs=2))
    assert sorted(os.listdir("saves-0")) == [f"1.{suffix}", f"2.{suffix}"]
    os.rename(f"saves-0/2.{suffix}", f"moved.{suffix}")
    if only_weights:
        model = new_model(2)
        model.load_weights(f"moved.{suffix}")
    else:
        model = keras.saving.load_model("moved.keras")

    assert train(model, epochs=3, initial_epoch=2) == runs[0] != runs[1]
    figures = load_report(runs[0]).to_dict()
    assert [(each["start_step"], each["end_step"]) for each in figures["attempts"]] == [(0, 8), (8, 12)]
    assert not any("run_name" in note for note in figures["notes"]) and len(os.listdir("telemetry")) == 2


@pytest.mark.parametrize("name", [None, "named"])
def test_updates_that_loss_scaling_skipped_are_not_lost_after_a_backup_inside_an_epoch(name):
    class Dying(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 12:
                raise ZeroDivisionError

    def attempt(*callbacks):
        model = new_model(0)
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**127), "mse")
        backup = keras.callbacks.BackupAndRestore("backup", save_freq=10, delete_checkpoint=False)
        data = keras.ops.ones((16, 4)), keras.ops.ones((16, 1)) * 9
        model.fit(*data, batch_size=1, verbose=0, callbacks=[backup, *callbacks, telemetry])
        return int(model.optimizer.inner_optimizer.iterations)

    telemetry = TelemetryCallback(**quiet(run_name=name))
    with pytest.raises(ZeroDivisionError):
        attempt(Dying())
    telemetry = TelemetryCallback(**quiet(run_name=name))
    assert 16 < attempt() < 26
    attempts = load_report(telemetry.run_dir).to_dict()["attempts"]
    assert [(each["start_step"], each["end_step"]) for each in attempts] == [(0, 12), (10, 26)]


def test_fine_tuning_from_the_last_epochs_own_number_loses_nothing():
    model, telemetry = new_model(0), TelemetryCallback(**quiet())
    data = keras.ops.ones((8, 4)), keras.ops.ones((8, 1))
    history = model.fit(*data, batch_size=2, epochs=3, verbose=0, callbacks=[telemetry])
    model.compile(optimizer="adam", loss="mse")
    model.fit(
        *data, batch_size=2, epochs=4, initial_epoch=history.epoch[-1], verbose=0, callbacks=[telemetry]
    )
    figures = load_report(telemetry.run_dir).to_dict()
    assert [(each["start_step"], each["end_step"]) for each in figures["attempts"]] == [(0, 12), (12, 20)]
    assert not figures["seconds"].get("lost_progress")
