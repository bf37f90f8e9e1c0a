"""Markers and reads, on the simulated device. The checks of `doctor` try the same on a real one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from telemetry_callbacks._platform.probes import device_clocks
from telemetry_callbacks._platform.probes.device_clocks import CudaClock, cuda_clock_if_in_use
from telemetry_callbacks._platform.probes.identity import device_identity
from telemetry_callbacks._platform.probes.scalars import to_floats
from telemetry_callbacks._platform.probes.torch_norms import gradient_norm
from telemetry_callbacks._platform.timers import Timers
from tests.support.simulated_cuda import GARBAGE, UUIDS, simulate


@pytest.fixture
def machine(clock):
    with simulate() as runtime:
        yield runtime


@pytest.fixture
def cuda(machine):
    """As on a node's second rank."""
    torch.cuda.set_device(1)
    return machine


def elsewhere(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def launch(seconds, device=None):
    """Gives the time at which it ends."""
    stream = torch.cuda.current_stream(device)
    stream.launch(seconds)
    return stream.end.ns


class TestTheSimulationIsStrict:
    def test_a_new_thread_starts_device_zero(self, cuda):
        def enter(stream):
            with torch.cuda.stream(stream):
                pass

        elsewhere(enter, torch.cuda.Stream())
        assert cuda.contexts == {0, 1}

    def test_streams_do_not_wait_for_each_other(self, cuda):
        launch(1)
        value, side = torch.ones((), device="cuda"), torch.cuda.Stream()
        with torch.cuda.stream(side):
            assert value.item() == GARBAGE
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            assert value.item() == 1

    def test_a_read_on_another_thread_ruins_a_capture(self, cuda):
        value = torch.ones((), device="cuda")
        with (
            pytest.raises(RuntimeError, match="during capture"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
            pytest.raises(RuntimeError, match="not permitted"),
        ):
            elsewhere(value.item)

    def test_devices_do_not_mix(self, cuda):
        model = torch.nn.Linear(2, 1).to("cuda")
        with pytest.raises(RuntimeError, match="same device"):
            model(torch.ones(2))
        model(torch.ones(2).cuda()).backward()
        assert model.weight.grad.device == torch.device("cuda:1")


def test_markers_stay_true_for_days_with_no_sync_and_few_events(cuda, clock):
    device = CudaClock()
    for _ in range(200):
        clock.sleep(3600)
        ends = launch(0.05)
        marker = device.mark()
        assert marker.reached_ns() is None
        clock.sleep(1)
        assert marker.reached_ns() == pytest.approx(ends, abs=60_000)
    made = cuda.events_made
    for _ in range(1000):
        device.mark()
    assert cuda.events_made - made <= 2
    assert not cuda.syncs


def test_a_marker_read_days_later_on_another_thread_is_still_true(cuda, clock):
    device, ends = CudaClock(1), launch(0.05)
    marker = device.mark()
    clock.sleep(5 * 86400)
    device.mark()
    assert elsewhere(marker.reached_ns) == pytest.approx(ends, abs=10_000)
    assert cuda.contexts == {1}


def test_our_stream_when_busy_is_not_waited_for_and_not_believed(cuda, clock):
    device = CudaClock()
    device.mark()
    clock.sleep(3)
    cuda.streams[1, -1, 0].launch(0.5)
    ends, began, marker = launch(0.2), clock.ns, device.mark()
    assert clock.ns == began
    marker.wait()
    assert marker.reached_ns() == pytest.approx(ends, abs=200_000)


def test_nothing_is_recorded_in_a_graph_or_on_an_unused_gpu(machine):
    torch.cuda.current_device()
    device = cuda_clock_if_in_use()
    assert device.mark() is None
    assert not machine.contexts
    torch.cuda.set_device(1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        device.synchronize()
        assert device.mark() is None
    assert machine.events_made == 0


def test_reading_makes_no_context_on_another_gpu(cuda):
    assert elsewhere(to_floats, [torch.ones(1, device="cuda"), torch.tensor(2, device="cuda")]) == [1, 2]
    assert cuda.contexts == {1}


def test_a_capture_survives_a_reader(cuda):
    value, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    marker = CudaClock().mark()
    with torch.cuda.graph(graph):
        value += 1
        assert elsewhere(marker.reached_ns) is not None
        assert elsewhere(to_floats, [value]) == [0]
    graph.replay()
    assert value.item() == 1
    assert cuda.thread.capture_mode == 0


def test_reading_and_norms_do_not_wait_for_queued_work(cuda, clock):
    ready = torch.tensor(2.0, device="cuda")
    parameters = [torch.zeros(1, device=device, requires_grad=True) for device in ("cuda", "cpu")]
    for parameter, gradient in zip(parameters, (3, 4), strict=True):
        parameter.grad = torch.full_like(parameter, gradient)
    began = clock.ns
    launch(4)
    norm = gradient_norm(torch.optim.SGD(parameters))
    assert (to_floats([ready]), clock.ns) == ([2], began)
    assert norm.item() == 5


@pytest.mark.parametrize("stray_context", [False, True])
def test_the_clock_finds_a_gpu_that_was_never_made_current(machine, clock, stray_context):
    torch.ones(1, device="cuda:1")
    if stray_context:
        torch.cuda.synchronize()
    ends, marker = launch(1, device=1), cuda_clock_if_in_use().mark()
    assert marker.reached_ns() is None
    clock.sleep(2)
    assert marker.reached_ns() == pytest.approx(ends, abs=60_000)
    assert device_identity().uuid == UUIDS[1]
    assert (0 in machine.contexts, torch.cuda.current_device()) == (stray_context, 0)


def test_a_hung_device_blocks_no_query(cuda, clock):
    device = CudaClock()
    device.mark()
    gate = cuda.hang(every_stream=True)
    markers = []
    for _ in range(3):
        clock.sleep(5)
        markers.append(device.mark())
    assert [marker.reached_ns() for marker in markers] == [None] * 3
    gate.set()
    assert None not in [marker.reached_ns() for marker in markers]


def test_after_a_device_error_markers_have_host_time_and_values_are_absent(cuda, clock):
    device, value = CudaClock(), torch.ones((), device="cuda")
    launch(1)
    marker, began = device.mark(), clock.ns
    cuda.fail()
    marker.wait()
    device.synchronize()
    assert (marker.reached_ns(), device.mark(), to_floats([value, 3])) == (began, None, [None, 3])


def test_someone_who_hunts_for_syncs_is_shown_none_of_ours(cuda):
    value = torch.ones((), device="cuda")
    cuda.sync_debug_mode = 1
    assert to_floats([value]) == [None]


def test_timers_find_cuda_once_it_is_in_use(machine, clock):
    timers = Timers()
    assert cuda_clock_if_in_use() is None
    with timers("x"):
        clock.sleep(1)
    launch(0.5)
    with timers("x"):
        launch(0.25)
    assert not machine.syncs
    assert timers("x").elapsed() == pytest.approx(1.25, abs=1e-4)


def test_a_timer_in_which_cuda_starts_waits_for_it(machine):
    timers = Timers()
    with timers("x"):
        launch(0.25)
    assert timers("x").elapsed() == pytest.approx(0.25, abs=1e-4)


def test_torch_still_has_the_private_names_that_we_read():
    assert device_clocks.cuda_hint()._initialized is torch.cuda.is_initialized()
    assert hasattr(torch._C, "_cuda_hasPrimaryContext") or not torch.backends.cuda.is_built()
