"""Whatever a fit changes in the process is changed back, in whichever order overlapping fits end."""

import copy
import gc
import itertools
import random
import weakref

import pytest

from telemetry_callbacks._core.patches import Patches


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
@pytest.mark.parametrize("order", itertools.permutations(range(3)))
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
