"""The last whole save is the step that Keras's own checkpoint holds."""

import itertools

import keras
import pytest

from tests.keras.jobs import Watched, arrays, make_model
from tests.support.loops import Crash


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(("frequency", "saved"), [(15, 15), ("epoch", 20)])
def test_a_fit_that_fails_at_step_27(frequency, saved, is_first):
    def crash(batch, logs):
        if next(begun) == 27:
            raise Crash

    model, telemetry, begun = make_model(), Watched(), itertools.count()
    callbacks = [telemetry, keras.callbacks.ModelCheckpoint("last.keras", save_freq=frequency)]
    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_begin=crash),
        *callbacks[:: 1 if is_first else -1],
    ]
    with pytest.raises(Crash):
        model.fit(*arrays(20), batch_size=2, epochs=4, verbose=0, callbacks=callbacks)
    figures = telemetry.report()
    assert figures["checkpoints"]["last_step"] == saved
    assert int(keras.saving.load_model("last.keras").optimizer.iterations) == saved
    [finding] = [each for each in figures["findings"] if each["category"] == "unsaved_work"]
    assert (finding["start_step"], finding["end_step"]) == (saved, 27)
    assert figures["progress"]["remaining_steps"] == 40 - saved
