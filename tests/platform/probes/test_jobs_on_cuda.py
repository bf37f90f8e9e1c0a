"""Whole jobs on the simulated device."""

import inspect
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from telemetry_callbacks import Telemetry
from telemetry_callbacks._training import collectives
from telemetry_callbacks.lightning import TelemetryCallback
from tests.support.accounting import Keeping, exactly, quiet, report, spent
from tests.support.lightning_jobs import Model, loader, trainer
from tests.support.loops import new_process
from tests.support.simulated_cuda import simulate


@pytest.fixture
def machine():
    with simulate() as runtime:
        yield runtime


@pytest.fixture
def cuda(clock, machine):
    """On the scripted clock, as a node's second rank."""
    torch.cuda.set_device(1)
    return machine


def launch(seconds, device=None):
    torch.cuda.current_stream(device).launch(seconds)


def nearly(**seconds):
    """The device's clock drifts."""
    return pytest.approx(seconds, abs=2e-3)


def large(seconds):
    return {category: time for category, time in seconds.items() if time > 2e-3}


def noted(words):
    return any(words in note for note in report()["notes"])


class OnDevice(Model):
    def training_step(self, batch, batch_idx):
        launch(0.1)
        return self.loss(batch)

    def on_train_end(self):
        torch.cuda.synchronize()


def test_a_loop_on_a_gpu_that_is_not_the_current_one(clock, machine):
    loss = torch.zeros((), device="cuda:1")
    with Telemetry(**quiet()) as telemetry:
        for step in range(9):
            with telemetry.step(step):
                launch(1, device=1)
                telemetry.record({"loss": loss.add_(1)})
        torch.cuda.synchronize(1)
    assert large(spent()) == nearly(productive=9)
    assert (report()["model"]["last_loss"], machine.contexts) == (5, {1})


def test_a_value_on_a_second_gpu_waits_for_that_gpu(cuda, clock):
    torch.ones(1, device="cuda")
    with Telemetry(**quiet()) as telemetry:
        for step in range(3):
            with telemetry.step(step):
                launch(1, device=0)
                telemetry.record({"loss": torch.full((), 2.0, device="cuda:0")})
        telemetry.state_dict()  # has the worker take what it can
        torch.cuda.synchronize(0)
    assert (report()["model"]["last_loss"], cuda.early_reads) == (2, [])


def test_under_manual_optimization_the_copy_of_the_loss_is_waited_for(cuda):
    class Manual(OnDevice):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().step()
            return torch.full((), 2.0, device="cuda")

    class Averaging(TelemetryCallback):
        def on_train_batch_end(self, *args):
            launch(1)  # as a callback before ours would
            super().on_train_batch_end(*args)
            self.state_dict()

    trainer(Averaging(**quiet()), accelerator="cuda", devices=[1], max_epochs=1).fit(Manual(), loader(3))
    assert (report()["model"]["last_loss"], cuda.early_reads) == (2, [])


def test_a_close_while_the_device_is_behind_reads_nothing_early(cuda, caplog):
    with Telemetry(**quiet(close_timeout_seconds=2)) as telemetry:
        for step in range(4):
            with telemetry.step(step):
                launch(0 if step < 2 else 100)
                telemetry.record({"loss": torch.full((), 2.0, device="cuda")})
    assert (report()["steps"], report()["model"]["last_loss"], cuda.early_reads) == (4, 2, [])
    assert noted("had not finished") and not caplog.messages


def test_values_recorded_in_a_capture_are_left_out(cuda, caplog):
    loss, graph = torch.full((), 2.0, device="cuda"), torch.cuda.CUDAGraph()
    with Telemetry(**quiet()) as telemetry:
        with telemetry.step(0), torch.cuda.graph(graph):
            telemetry.record({"loss": loss})
        with telemetry.step(1):
            telemetry.record({"loss": loss})
    assert (report()["model"]["last_loss"], graph.kernels, caplog.messages) == (2, [], [])
    assert noted("CUDA graph")


def test_a_hang_is_reported_while_a_read_is_stuck_behind_it(machine):
    reported, loss = threading.Event(), torch.ones((), device="cuda")
    with Telemetry(**quiet(hang_timeout_seconds=0.4, on_hang=lambda _: reported.set())) as telemetry:
        for step in range(3):
            with telemetry.step(step):
                telemetry.record({"loss": loss})
        gate = machine.hang(every_stream=True)
        with telemetry.step(3):
            in_time = reported.wait(15)
            gate.set()
    assert in_time and machine.syncs.keys() - {"MainThread"}


def test_a_device_side_assert_gets_no_warning_of_ours(cuda, caplog, monkeypatch):
    monkeypatch.delenv("TELEMETRY_CALLBACKS_STRICT")
    loss = torch.ones((), device="cuda")
    with pytest.raises(RuntimeError, match="device-side assert"), Telemetry(**quiet()) as telemetry:
        for step in range(9):
            with telemetry.step(step), telemetry.timers("work"):
                launch(1)
                if step == 5:
                    cuda.fail()
                telemetry.record({"loss": loss, "other": loss})
    assert (report()["status"], report()["steps"], caplog.messages) == ("failed", 6, [])
    assert noted("The GPU reported an error")


def test_the_copy_that_fabric_starts_in_a_fetch_is_input(cuda, clock):
    from lightning.fabric import Fabric

    class Large(torch.Tensor):
        def to(self, *args, **kwargs):
            launch(0.5)
            return self.as_subclass(torch.Tensor).to(*args, **kwargs)

    rows = torch.utils.data.DataLoader(range(11), collate_fn=lambda _: torch.ones(2).as_subclass(Large))
    batches = Fabric(accelerator="cuda", devices=[1]).setup_dataloaders(rows)
    with Telemetry(**quiet()) as telemetry:
        for step, _ in enumerate(telemetry.track(batches)):
            with telemetry.step(step):
                launch(1)
        torch.cuda.synchronize()
    # The device clock starts with the first step, and so after the first copy.
    assert large(spent()) == nearly(productive=11, data_loading=5, training_preparation=0.5)


def events_a_step(cuda, job):
    counts = []
    for steps in (10, 20):
        before = cuda.events_recorded
        job(steps)
        counts.append(cuda.events_recorded - before)
    return (counts[1] - counts[0]) // 10


@pytest.mark.parametrize(("level", "events"), [(2, 6), (1, 4)])
def test_the_events_of_a_lightning_step(cuda, level, events):
    def job(steps):
        callback = TelemetryCallback(**quiet(run_name=f"run{steps}", timer_log_level=level))
        trainer(callback, accelerator="cuda", devices=[1], max_epochs=1).fit(OnDevice(), loader(steps))

    torch.ones(1, device="cuda")
    job(1)
    assert events_a_step(cuda, job) == events
    assert large(spent("run20")) == nearly(productive=2)


def test_the_events_of_a_loop_step(cuda):
    def job(steps):
        with Telemetry(**quiet(run_name=f"run{steps}")) as telemetry:
            for step, _ in enumerate(telemetry.track([[0.0]] * steps)):
                with telemetry.step(step):
                    telemetry.record({"rate": 0.1})

    job(1)
    assert events_a_step(cuda, job) == 3


def test_a_convolutional_model_is_held_to_the_tf32_peak(cuda):
    model = OnDevice()
    model.stem = torch.nn.Conv2d(1, 1, 1)
    trainer(TelemetryCallback(**quiet()), accelerator="cuda", devices=[1], max_epochs=1).fit(model, loader(2))
    assert report()["settings"]["peak_flops_per_second"] == 156e12
    assert noted("TF32 peak")


def test_one_process_reports_its_own_gpu_alone(machine, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    sink, held = Keeping(), torch.ones(1, device="cuda:1")
    with Telemetry(**quiet(sinks=[sink], system_interval_seconds=0.05)) as telemetry:
        deadline, step = time.monotonic() + 20, 0
        while not sink.values("system/gpu/1/power_watts") and time.monotonic() < deadline:
            with telemetry.step(step := step + 1):
                time.sleep(0.02)
    gpus = {key.split("/")[2] for record in sink.records for key in record.values if "system/gpu/" in key}
    assert {gpu for gpu in gpus if gpu.isdigit()} == {str(held.get_device())}


def test_a_backward_graph_that_compiles_on_autograds_thread_is_booked(clock):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def compiler(graph, inputs):
        clock.sleep(0.25)
        return make_boxed_func(graph.forward)

    layer = torch.nn.Linear(2, 1)
    compiled = torch.compile(layer, backend=aot_autograd(fw_compiler=compiler, bw_compiler=compiler))
    with Telemetry(**quiet()) as telemetry:
        for step in range(20):
            with telemetry.step(step):
                clock.sleep(1)
                loss = (compiled if step >= 15 else layer)(torch.ones(2)).sum()
                autograd = threading.Thread(target=loss.backward)
                autograd.start()
                autograd.join()
    assert spent() == exactly(productive=20, compilation=0.5)


class TestWaitsOnAStream:
    @pytest.fixture
    def watched(self, cuda, clock):
        """Runs an action in a step of a watched rank, and gives the seconds booked as a wait."""
        from telemetry_callbacks._core.guard import Guard
        from telemetry_callbacks._core.patches import Patches
        from telemetry_callbacks._platform.probes.device_clocks import CudaClock
        from telemetry_callbacks._session.recording import timeline as tl
        from telemetry_callbacks._training.blocking import Blocking

        def run(action, guard=None, model=None):
            timeline = tl.Timeline(clock.now_ns)
            timeline.device = CudaClock()
            with Patches() as patches:
                collectives.CollectiveWatch(
                    Blocking(timeline, lambda: True), model, patches, guard or Guard()
                )
                timeline.enter(tl.BACKWARD)
                action()
            torch.cuda.synchronize()
            times = [event.marker.reached_ns() for event in list(timeline.events)[1:]]
            return sum(times[1::2]) / 1e9 - sum(times[::2]) / 1e9

        return run

    def test_fsdp2_waits_for_a_reduce_scatter_in_post_backward(self, watched, monkeypatch):
        from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup as Group

        assert "current_stream().wait_event" in inspect.getsource(Group.post_backward)
        monkeypatch.setattr(Group, "post_backward", lambda group: launch(0.5))
        assert watched(lambda: Group.post_backward(None)) == pytest.approx(0.5, abs=1e-3)

    @pytest.mark.parametrize(("async_op", "wait"), [(False, 0.5), (True, 0)])
    def test_a_blocking_collective_has_no_work_to_wait_for(self, watched, monkeypatch, async_op, wait):
        monkeypatch.setattr(dist.ProcessGroup, "barrier", lambda group, opts: launch(0.5))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            assert watched(lambda: dist.barrier(async_op=async_op)) == pytest.approx(wait, abs=1e-3)
        finally:
            dist.destroy_process_group()

    @pytest.mark.parametrize(
        ("engine", "wait"), [("FullyShardedDataParallel", 0.5), ("DeepSpeedEngine", 0.5), ("Plain", 0)]
    )
    def test_fsdp1_and_deepspeed_wait_for_the_streams_of_their_collectives(self, watched, engine, wait):
        def step():
            gathering, reducing = torch.cuda.Stream(), torch.cuda.Stream()
            gathering.launch(0.5)
            reducing.wait_stream(gathering)  # holds up no compute
            torch.cuda.current_stream().wait_stream(gathering)

        assert watched(step, model=type(engine, (), {})()) == pytest.approx(wait, abs=1e-3)

    def test_every_blocking_call_of_torch_goes_through_a_watched_method(self):
        import re

        called = set(re.findall(r"work = group\.(\w+)\(", inspect.getsource(dist.distributed_c10d)))
        in_a_coalescing_manager = {"all_gather_single_coalesced", "reduce_scatter_single_coalesced"}
        assert (
            called - {"allreduce", "_end_coalescing", *collectives._OTHER_COLLECTIVES}
            == in_a_coalescing_manager
        )


@pytest.mark.parametrize(("in_ray_train", "startup"), [(False, 0), (True, 600)])
def test_the_idle_age_of_a_ray_worker_is_no_startup(clock, monkeypatch, in_ray_train, startup):
    worker = SimpleNamespace(WORKER_MODE=1, global_worker=SimpleNamespace(mode=1))
    context = SimpleNamespace(_train_context=object() if in_ray_train else None)
    monkeypatch.setitem(sys.modules, "ray._private.worker", worker)
    monkeypatch.setitem(sys.modules, "ray.train.v2._internal.execution.context", context)
    new_process(clock, age=600)
    with Telemetry(**quiet()) as telemetry, telemetry.step(0):
        clock.sleep(1)
    assert spent().get("startup", 0) == startup
    assert noted("Ray may have started") != in_ray_train
