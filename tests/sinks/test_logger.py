import csv
import threading

from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks.sinks._dispatcher import Dispatcher
from telemetry_callbacks.sinks._registry import FrameworkLoggers, make_sinks
from tests.support.readback import tensorboard_scalars
from tests.support.sinks import odd_values, run_info, summary, window


def started(*loggers, logged=None):
    guard = Guard()
    dispatcher = Dispatcher(make_sinks(["logger"], FrameworkLoggers(loggers, logged=logged), guard), guard)
    dispatcher.start(run_info())
    return dispatcher


def test_mlflow_csv_and_tensorboard_get_every_window_even_after_they_are_finalized(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow = MLFlowLogger(tracking_uri=(tmp_path / "mlruns").as_uri())
    table, board = CSVLogger("csv"), TensorBoardLogger("board")
    dispatcher = started(mlflow, table, board, logged=lambda key: key == "theirs")
    odd = {key: value for key, value in odd_values().items() if key.isascii()}
    dispatcher.publish([window(5, {"learning/loss": 5.0, "theirs": 1.0, **odd})])
    dispatcher.write_inline()
    for logger in (mlflow, table, board):
        logger.finalize("success")
    dispatcher.publish([window(7), window(7, {"goodput/goodput": 75.0}, "goodput"), summary(7)])
    dispatcher.close(10)
    dispatcher.write_inline()

    assert not dispatcher.dropped()
    history = mlflow.experiment.get_metric_history(mlflow.run_id, "learning/loss")
    assert [(point.step, point.value) for point in history] == [(5, 5), (7, 7)]
    assert mlflow.experiment.get_run(mlflow.run_id).info.status == "FINISHED"
    with open(f"{table.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(row["step"], row["goodput/goodput"]) for row in rows] == [("5", ""), ("7", "75.0")]
    assert "theirs" not in rows[0]
    assert tensorboard_scalars("board")["learning/loss"] == [(5, 5), (7, 7)]


def test_loggers_are_called_only_on_the_training_thread_and_fail_alone(caplog):
    threads = []

    class Watched(CSVLogger):
        def log_metrics(self, metrics, step=None):
            threads.append(threading.get_ident())

    class Broken(CSVLogger):
        def log_metrics(self, metrics, step=None):
            raise ConnectionError("down")

    dispatcher = started(Broken("a"), Watched("b"))
    for step in (1, 2):
        dispatcher.publish([window(step)])
        dispatcher.write_inline()
    dispatcher.publish([window(3)])
    closer = threading.Thread(target=dispatcher.close, args=(10,))
    closer.start()
    closer.join()
    assert len(threads) == 2
    dispatcher.write_inline()
    assert threads == [threading.get_ident()] * 3
    assert dispatcher.dropped() == {"logger": 3}
    assert len(caplog.messages) == 1
