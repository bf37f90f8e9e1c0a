"""What a timer costs on the CPU, beside Megatron's with its device sync made a no-op."""

from __future__ import annotations

import argparse
import timeit

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._platform.timers import Timers, TimerTap
from tests.support.megatron import load_megatron_timers

LOOKED_UP = 'timers("x").start(); timers("x").stop()'
HELD = "timer.start(); timer.stop()"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    number = 5_000 if parser.parse_args().quick else 200_000
    megatron = load_megatron_timers()

    def show(label: str, statement: str, timers: object, **names: object) -> None:
        names |= {"timers": timers, "timer": timers("x")}
        best = min(timeit.repeat(statement, globals=names, number=number, repeat=7))
        print(f"{label:<44}{best / number * 1e6:7.2f} us")

    for label, statement in (("start + stop", HELD), ("start + stop, looked up by name", LOOKED_UP)):
        show(label, statement, Timers())
        if megatron is not None:
            show("  Megatron", statement, megatron.Timers(2, "minmax"))
    show("with block", 'with timers("x"): pass', Timers())
    show("with block, above the log level", 'with timers("x"): pass', Timers(0))
    timers = Timers()
    show("start + stop + a window's cut", f"{HELD}; tap.cut()", timers, tap=TimerTap(timers, Guard()))
    if megatron is None:
        print("To compare: pip install --no-deps megatron-core")


if __name__ == "__main__":
    main()
