"""Jobs to be traced. Each line of standard input names one and its folder, and a fork runs it."""

import contextlib
import itertools
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch

from telemetry_callbacks import Telemetry
from tests.support.forking import exit_code, fork

is_traced = torch.autograd._profiler_enabled


def telemetry(**options):
    quiet = {"run_name": "run", "sinks": [], "print_summary": False, "html_report": False}
    return Telemetry(**quiet | {"log_every_n_steps": 10, "find_causes": False} | options)


def steps():
    """Until the test makes the file `stop`."""
    for step in itertools.count():
        if Path("stop").exists():
            return
        if step == 20:
            Path("ready").touch()
        yield step


def work(seconds=0.01):
    torch.ones(4).sum()
    time.sleep(seconds)


def train(each_step=work, between=lambda job: None, **options):
    with telemetry(**options) as job:
        for step in steps():
            with job.step(step):
                each_step()
            between(job)
    assert not is_traced() and not hasattr(torch.autograd.profiler.profile._prepare_trace, "__wrapped__")


def when_traced(action):
    """For `between`: run `action` once, when a whole step of our trace is over."""
    seen = []

    def between(job):
        if is_traced() and len(seen) < 3:
            seen.append(job)
            if len(seen) == 3:
                action(job)

    return between


def own_profile(during=lambda: None, **options):
    with torch.profiler.profile(**options) as profile:
        torch.ones(4).mean()
        during()
        torch.ones(4).mean()
    assert sum(event.name == "aten::mean" for event in profile.events()) == 2
    Path("theirs").touch()


def steady():
    train(html_report=True)


def learning():
    """A fit that is traced ends with the weights, and the random state, of one that is not."""
    results = []
    for is_watched in (True, False):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout())
        optimizer, count = torch.optim.SGD(model.parameters(), 0.01), itertools.count()

        def learn(model=model, optimizer=optimizer, count=count):
            optimizer.zero_grad()
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            next(count)

        if is_watched:
            train(lambda: (learn(), time.sleep(0.005)))
        else:
            for _ in range(results[0][0]):
                learn()
        results.append((next(count), model[0].weight.tolist(), torch.rand(1).item()))
    assert results[0] == results[1]


def costly_to_trace():
    """Traced steps take twenty times as long, and the export is longer than the hang timeout."""
    export = torch.profiler.profile.export_chrome_trace
    torch.profiler.profile.export_chrome_trace = lambda *args: (time.sleep(2), export(*args))
    train(lambda: work(1.2 if next(slow) else 0.01), hang_timeout_seconds=1.5)


slow = (is_traced() and not Path("slowed").exists() and not Path("slowed").touch() for _ in itertools.count())


def slower_afterwards():
    seen = set()
    train(lambda: (seen.add(is_traced()), work(0.03 if True in seen else 0.01)))


def slowing():
    count = itertools.count()
    train(lambda: work(0.01 if next(count) < 120 else 0.05), trace_on_slowdown=True, html_report=True)


def evaluating_after_each_step():
    def evaluate(job):
        with job.phase("evaluation"):
            assert not is_traced()

    train(between=evaluate)


def hanging():
    train(between=lambda job: Path("ready").exists() and time.sleep(60), hang_timeout_seconds=0.5)


def stuck_unwatched():
    train(between=lambda job: Path("ready").exists() and time.sleep(60), hang_timeout_seconds=None)


def killed_in_the_trace():
    train(between=when_traced(lambda job: os.kill(os.getpid(), signal.SIGKILL)))


def ending_in_the_trace():
    train(between=when_traced(lambda job: Path("stop").touch()))
    own_profile()


def failing_in_the_trace():
    with contextlib.suppress(ZeroDivisionError):
        train(between=when_traced(lambda job: 1 / 0))
    assert not is_traced()
    own_profile()


def closed_by_another_thread():
    def close(job):
        on_another_thread(job.close)
        next(iter(torch.utils.data.DataLoader([1])))
        assert not is_traced()
        Path("stop").touch()

    with telemetry() as job:
        between = when_traced(close)
        for step in steps():
            with job.step(step):
                work()
            between(job)
    own_profile()
    assert not is_traced()


def several_steps_in_a_call():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    from telemetry_callbacks.keras import TelemetryCallback

    def batches():
        for _ in steps():
            work()
            yield torch.ones(2, 1), torch.ones(2, 1)

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", steps_per_execution=4)
    callback = TelemetryCallback(run_name="run", sinks=[], print_summary=False, find_causes=False)
    model.fit(batches(), callbacks=[callback], verbose=0)


def failing_export():
    torch.profiler.profile.export_chrome_trace = lambda *args: open("/no/such/folder")  # noqa: SIM115
    train()


def profiled_throughout():
    own_profile(train_under_a_profiler)


def train_under_a_profiler():
    with telemetry() as job:
        for step in steps():
            with job.step(step):
                work()


def profiled_throughout_on_another_thread():
    thread = threading.Thread(target=own_profile, args=(lambda: list(map(work, (0.05 for _ in steps()))),))
    thread.start()
    train()
    thread.join()


def profiled_earlier():
    with torch.profiler.profile() as kept:
        work()
    train()
    assert kept.events()


def on_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def profiling_on_this_thread():
    train(between=when_traced(lambda job: own_profile()))


def profiling_on_a_thread_that_training_waits_for():
    train(between=when_traced(lambda job: on_another_thread(lambda: own_profile(with_stack=True))))


def profiling_on_a_thread_for_many_steps():
    thread = threading.Thread(target=own_profile, args=(lambda: time.sleep(0.3),))
    train(between=when_traced(lambda job: thread.start()))
    thread.join()


def profiling_on_both_threads():
    train(between=when_traced(lambda job: (on_another_thread(own_profile), own_profile())))


def profiling_from_inside_a_range():
    """The range begins in our trace, and ends in the job's."""

    def start_inside(job):
        for _ in range(3000):
            torch.ones(4)
        with contextlib.ExitStack() as outer:
            outer.enter_context(torch.profiler.record_function("outer"))
            own_profile(during=outer.close)

    train(between=when_traced(start_inside))


def forking():
    def child():
        assert not is_traced() and sys.getprofile() is None
        own_profile()
        os._exit(0)  # as a loader worker does

    def check(job):
        assert exit_code(fork(child), 20) == 0

    train(between=when_traced(check))


def forking_afterwards():
    """As a script, since no fork of `tests.support.forking` gets as far as the exit handlers of C++."""
    train()
    if not (pid := os.fork()):
        sys.exit(7)
    assert exit_code(pid, 10) == 7


def on_jax(interrupts=False):
    import jax

    square, ones = jax.jit(lambda x: x @ x), jax.numpy.ones((64, 64))

    def own_trace():
        with jax.profiler.trace("own"):
            square(ones).block_until_ready()

    with telemetry() as job:
        for step in steps():
            with job.step(step):
                job.record({"loss": square(ones).sum()})
                time.sleep(0.01)
            if interrupts and jax._src.profiler._profile_state.profile_session is not None:
                on_another_thread(own_trace)


def profiling_jax_on_another_thread():
    on_jax(interrupts=True)
    assert list(Path("own").rglob("*.trace.json.gz"))
    Path("theirs").touch()


def rank_of_two(rank, meeting):
    """Rank 1 is the slower, and its export is slow too."""
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    export = torch.profiler.profile.export_chrome_trace
    torch.profiler.profile.export_chrome_trace = lambda *args: (time.sleep(1.5 * rank), export(*args))
    with telemetry(hang_timeout_seconds=1) as job:
        for step in itertools.count():
            with job.step(step):
                work(0.02 + 0.02 * rank * is_traced())
                torch.distributed.all_reduce(stop := torch.tensor(float(Path("stop").exists())))
            if step == 20:
                Path("ready").touch()
            if stop:
                break


def two_ranks():
    ranks = [fork(in_order, rank_of_two, rank, os.path.abspath("meeting")) for rank in range(2)]
    assert list(map(exit_code, ranks)) == [0, 0]


def in_order(job, *args):
    """A failure on any thread fails the job."""
    threading.excepthook = lambda failure: (threading.__excepthook__(failure), os._exit(1))
    job(*args)


def run(name, folder):
    os.chdir(folder)
    os.setpgid(0, 0)
    os.mkdir("tmp")
    os.environ["TMPDIR"] = os.path.abspath("tmp")
    sys.modules["tempfile"].tempdir = None
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 2)
    in_order(globals()[name])


if __name__ == "__main__":
    import torch._inductor.config  # which the profiler and the optimizer would import in each fork

    if sys.argv[1:]:
        sys.exit(run(*sys.argv[1:]))
    for line in sys.stdin:
        print(pid := fork(run, *json.loads(line)), flush=True)
        print(exit_code(pid), flush=True)
