import threading

import pytest

from telemetry_callbacks import Telemetry
from tests.support.accounting import Keeping, exactly, quiet, report, spent
from tests.support.clocks import ScriptedDevice
from tests.support.loops import batches, new_process, train


def test_each_planted_cost_lands_in_its_category(clock):
    new_process(clock, age=3)
    with Telemetry(**quiet()) as telemetry:
        with telemetry.phase("device_init"):
            clock.sleep(2)
        clock.sleep(1.5)
        for step, _ in enumerate(telemetry.track(batches(clock, 20, 0.01))):
            with telemetry.step(step):
                clock.sleep(0.1)
            if step % 10 == 9:
                with telemetry.phase("checkpoint_save"):
                    clock.sleep(0.5)
                with telemetry.phase("export"):
                    clock.sleep(0.25)
        clock.sleep(0.125)
    assert spent() == exactly(
        startup=3, device_init=2, training_preparation=1.5, productive=2, data_loading=0.2,
        checkpoint_save=1, custom_export=0.5, other=0.125,
    )  # fmt: skip


def test_a_nested_phase_suspends_its_parent(clock):
    with Telemetry(**quiet()) as telemetry:
        for step in range(4):
            with telemetry.step(step):
                clock.sleep(1)
                with telemetry.phase("outer"):
                    clock.sleep(2)
                    with telemetry.phase("checkpoint_save"):
                        clock.sleep(4)
                    clock.sleep(2)
                clock.sleep(1)
    assert spent() == exactly(productive=8, custom_outer=16, checkpoint_save=16)


@pytest.mark.parametrize("name", ["productive", "stall", "downtime", "startup", "other"])
def test_only_the_listed_phase_names_are_categories(clock, name):
    with Telemetry(**quiet()) as telemetry, telemetry.phase(name):
        clock.sleep(1)
    assert spent() == {f"custom/{name}": 1}


def test_a_starved_job_is_not_productive(clock):
    train(clock, [1] * 100, fetch=4)
    assert report()["goodput"] == pytest.approx(0.2)
    assert "stall" not in spent()


def test_a_hang_is_a_stall(clock):
    train(clock, [1] * 50 + [901] + [1] * 49)
    assert spent() == exactly(productive=100, stall=900)
    assert report()["throughput"]["samples_per_second"] == pytest.approx(4)


@pytest.mark.parametrize(
    ("typical", "slow", "stall"),
    [(0.001, 0.9, 0), (0.001, 1.2, 1.199), (60, 290, 0), (60, 310, 250)],
)
def test_a_stall_takes_five_times_as_long_and_a_second_more(clock, typical, slow, stall):
    train(clock, [typical] * 20 + [slow] + [typical] * 20)
    assert spent().get("stall", 0) == pytest.approx(stall)


def test_work_queued_ahead_is_not_the_typical_step(clock):
    train(clock, [18.7, 9.7, 0.16, 0.83] + [0.96] * 20)
    assert report()["step_time"]["median_seconds"] == 0.96
    assert spent()["compilation"] == pytest.approx(18.7 + 9.7 - 2 * 0.96)
    assert "stall" not in spent()


def test_percentiles_and_deviation(clock):
    train(clock, [0.01] + [0.01] * 90 + [0.02] * 10)
    times = report()["step_time"]
    assert (times["median_seconds"], times["p95_seconds"]) == (0.01, 0.02)
    assert times["deviation_seconds"] == pytest.approx(0.001)


def test_an_evaluation_includes_its_fetches(clock):
    sink = Keeping()
    with Telemetry(**quiet(sinks=[sink])) as telemetry:
        for step, _ in enumerate(telemetry.track(batches(clock, 6))):
            with telemetry.step(step):
                clock.sleep(1)
            if step == 2:
                with telemetry.phase("evaluation"):
                    for index, _ in enumerate(telemetry.track(batches(clock, 3, 2))):
                        clock.sleep(0.5)
                        telemetry.record({"accuracy": index})
    assert spent() == exactly(productive=6, evaluation=7.5)
    assert sink.series("accuracy") == [(3, 1.0)]
    figures = report()
    assert figures["throughput"]["samples"] == 24
    assert figures["input"]["validation"]["blocked_total_seconds"] == 6
    assert figures["input"]["validation"]["compute_avg_seconds"] == 0.5


def test_starting_a_pass_is_data_loading(clock):
    class SlowToStart:
        def __iter__(self):
            clock.sleep(1)
            return iter([[0], [0]])

    with Telemetry(**quiet()) as telemetry:
        step = 0
        for _ in range(3):
            for _ in telemetry.track(SlowToStart()):
                with telemetry.step(step):
                    clock.sleep(0.1)
                step += 1
    assert spent() == exactly(productive=0.6, data_loading=3)
    assert report()["input"]["train"]["first_batch_avg_seconds"] == 1


def test_other_threads_block_nothing(clock):
    def in_the_background():
        with telemetry.phase("checkpoint_save"):
            list(telemetry.track(batches(clock, 2, 0.5)))

    with Telemetry(**quiet()) as telemetry:
        for step in range(3):
            with telemetry.step(step):
                thread = threading.Thread(target=in_the_background)
                thread.start()
                thread.join()
    assert spent() == exactly(productive=3)


@pytest.mark.parametrize(("fetch", "exposed"), [(0.005, 0), (0.08, 0.03)])
def test_only_the_part_of_a_fetch_that_idles_the_device_counts(clock, monkeypatch, fetch, exposed):
    device = ScriptedDevice(clock)
    monkeypatch.setattr("telemetry_callbacks._training.devices.cuda_clock_if_in_use", lambda: device)
    with Telemetry(**quiet()) as telemetry:
        for step, _ in enumerate(telemetry.track(batches(clock, 100, fetch))):
            with telemetry.step(step):
                device.launch(0.05)
        assert device.syncs == 0
        device.synchronize()
    assert spent() == exactly(productive=5, data_loading=fetch + 99 * exposed)
    assert report()["input"]["train"]["blocked_avg_seconds"] == pytest.approx(fetch)


def test_queued_work_is_not_booked_to_a_checkpoint(clock, monkeypatch):
    device = ScriptedDevice(clock)
    monkeypatch.setattr("telemetry_callbacks._training.devices.cuda_clock_if_in_use", lambda: device)
    with Telemetry(**quiet()) as telemetry:
        for step in range(10):
            with telemetry.step(step):
                device.launch(1)
        with telemetry.phase("checkpoint_save"):
            device.synchronize()
            clock.sleep(2)
    assert spent() == exactly(productive=10, checkpoint_save=2)


def test_a_jump_of_the_wall_clock_moves_no_duration(clock):
    with Telemetry(**quiet()) as telemetry:
        for step in range(10):
            with telemetry.step(step):
                clock.sleep(1)
                clock.epoch += -3600 if step % 2 else 100
    assert spent() == exactly(productive=10)


def test_a_tracked_loader_may_end_inside_a_productive_phase(clock):
    with Telemetry(**quiet()) as telemetry:
        for step in range(3):
            with telemetry.step(step), telemetry.phase("rollout", productive=True):
                for _ in telemetry.track(batches(clock, 2, 0.25)):
                    clock.sleep(1)
    assert spent() == exactly(productive=6, data_loading=1.5)
