"""Whatever a fit changes in the process is changed back, in whichever order overlapping fits end."""

import copy
import gc
import itertools
import random
import signal
import weakref

import pytest

from telemetry_callbacks._core.patches import Patches
from tests.support.accounting import report
from tests.support.processes import run_python


def new_kind():
    class Base:
        def inherited(self):
            return []

    class Loader(Base):
        def own(self):
            return []

        def __call__(self):
            return []

    return Loader


def tagging(tag):
    return lambda original: lambda *args: [*original(*args), tag]


PLACES = [("class", "own"), ("class", "inherited"), ("instance", "own"), ("instance", "__call__")]


@pytest.mark.parametrize(("owner", "name"), PLACES)
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_patches_are_undone_in_any_order(owner, name, order):
    kind = new_kind()
    loader, methods = kind(), dict(vars(kind))
    sets = {tag: Patches() for tag in range(3)}
    for tag, patches in sets.items():
        patches.wrap(kind if owner == "class" else loader, name, tagging(tag), "")
    for tag in order:
        assert getattr(loader, name)() == list(sets)
        sets.pop(tag).undo()
    assert (type(loader), vars(loader), dict(vars(kind))) == (kind, {}, methods)


@pytest.mark.parametrize("seed", range(20))
def test_sets_of_patches_come_and_go_at_random(seed):
    draw, kind = random.Random(seed), new_kind()
    loader, methods, live = kind(), dict(vars(kind)), {}
    for tag in range(40):
        if live and draw.random() < 0.45:
            live.pop(draw.choice(list(live))).undo()
        else:
            live[tag] = Patches()
            live[tag].wrap(kind, "inherited", tagging(tag), "")
            live[tag].wrap(loader, "own", tagging(tag), "")
            live[tag].shadow(loader, "size", tag)
        assert loader.own() == loader.inherited() == list(live)
        assert getattr(loader, "size", None) == max(live, default=None)
        assert vars(copy.deepcopy(loader)) == {}
    for patches in live.values():
        patches.undo()
    methods["__slotnames__"] = []  # left by `copy`
    assert (vars(loader), dict(vars(kind))) == ({}, methods)


def test_thousands_of_fits_that_each_overlap_the_next_leave_no_chain():
    kind, earlier = new_kind(), Patches()
    for tag in range(3000):
        later = Patches()
        later.wrap(kind, "own", tagging(tag), "")
        earlier.undo()
        earlier = later
    assert kind().own() == [2999]


def test_a_patch_under_somebody_elses_does_nothing_and_holds_nothing_once_it_is_undone():
    kind, model = new_kind(), new_kind()()
    freed = weakref.ref(model)
    gc.disable()
    try:
        with Patches() as patches:
            patches.wrap(kind, "own", tagging(model), "")
            kind.own = tagging("theirs")(kind.own)
            del model
        assert (kind().own(), freed()) == (["theirs"], None)
    finally:
        gc.enable()


OVERLAPPING = """
import atexit, gc, itertools, multiprocessing.process, signal, sys, threading
import torch, torch.utils.data.dataloader as loading
from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet

def state():
    wake_up = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(wake_up)
    kinds = multiprocessing.process.BaseProcess, loading._BaseDataLoaderIter, torch.autograd.profiler.profile
    threads = [thread.name for thread in threading.enumerate() if "sigterm" in thread.name]
    methods = [dict(vars(kind)) for kind in kinds]
    handler = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGURG)
    return methods, handler, wake_up, list(gc.callbacks), sys.getswitchinterval(), threads

def fit(name, saves):
    options = quiet(run_name=name, trace_on_slowdown=True, save_on_preemption="saves" if saves else None)
    with Telemetry(**options) as telemetry:
        for step, _ in enumerate(telemetry.track(torch.utils.data.DataLoader(range(4), 2))):
            with telemetry.step(step):
                telemetry.should_stop if saves else None
        yield

def on_a_thread(name, saves):
    began, may_end = threading.Event(), threading.Event()
    def run():
        for _ in fit(name, saves):
            began.set()
            may_end.wait()
    (thread := threading.Thread(target=run)).start()
    assert began.wait(60)
    yield
    may_end.set()
    thread.join()

list(fit("first", False))
before = state()
ways = [(fit, False), (fit, True), (on_a_thread, True)]
cases = itertools.product(itertools.product(ways, ways), (True, False))
for number, (chosen, first_ends_first) in enumerate(cases):
    fits = [way(f"{number}-{index}", saves) for index, (way, saves) in enumerate(chosen)]
    for each in fits:
        next(each)
    for each in fits if first_ends_first else fits[::-1]:
        list(each)
    assert state() == before, (chosen, first_ends_first, state()[1:], before[1:])

iterator = iter(torch.utils.data.DataLoader(range(8), num_workers=1))
next(iterator)
iterator._workers[0].terminate()
iterator._workers[0].join(30)
assert not iterator._workers[0].is_alive()
print("all undone", flush=True)
"""


def test_two_real_fits_leave_the_process_as_it_was_whichever_ends_first():
    assert "all undone" in run_python("-c", OVERLAPPING, timeout=200).stdout


SIGNALLED = """
import os, signal, threading, time
from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet

def begin(name):
    telemetry = Telemetry(**quiet(run_name=name))
    with telemetry.step(0):
        return telemetry

first, second = begin("first"), begin("second")
began = threading.Event()
threading.Thread(target=lambda: (begin("threaded"), began.set(), time.sleep(60)), daemon=True).start()
began.wait()
first.close()
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
"""


def test_sigterm_ends_every_open_fit_in_good_order_after_the_first_has_closed():
    run_python("-c", SIGNALLED, expect=-signal.SIGTERM)
    statuses = [report(name)["status"] for name in ("first", "second", "threaded")]
    assert statuses == ["completed", "preempted", "preempted"]
