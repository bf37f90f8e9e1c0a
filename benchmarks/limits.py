"""What a step costs at each limit on a job's input, and at ten times that limit.

A row is one hand-written loop. Its time runs until the fit has closed, so that the background work is in it.
Where the excess means more calls, both loops make the same number of them.
"""

import argparse
import logging
import tempfile
import time

import numpy as np

from telemetry_callbacks import Telemetry, load_report


def metric_names(scale):
    values = {f"metric/{index}": 1.0 for index in range(1000 * scale)}
    return lambda telemetry: telemetry.record(values)


def metric_names_with_arrays(scale):
    values = {f"metric/{index}": np.ones(()) for index in range(1000 * scale)}
    return lambda telemetry: telemetry.record(values)


def metric_names_one_by_one(scale):
    values = [{f"metric/{index % (1000 * scale)}": 1.0} for index in range(10_000)]
    return lambda telemetry: [telemetry.record(each) for each in values]


def length_of_metric_names(scale):
    values = {f"{index}".rjust(200 * scale, "m"): 1.0 for index in range(100)}
    return lambda telemetry: telemetry.record(values)


def watched_losses(scale):
    kinds = ["loss"] * 16 * scale + ["mean"] * 16 * (10 - scale)
    values = {f"{kind}/{index}": 1.0 for index, kind in enumerate(kinds)}
    return lambda telemetry: telemetry.record(values)


def blocks(open_block, names):
    def work(telemetry):
        for name in names:
            with open_block(telemetry, name):
                pass

    return work


def timer_names(scale):
    names = [f"timer {index % (256 * scale)}" for index in range(2560)]
    return blocks(lambda telemetry, name: telemetry.timers(name), names)


def phase_names(scale):
    return blocks(Telemetry.phase, [f"phase {index % (100 * scale)}" for index in range(1000)])


def length_of_phase_names(scale):
    return blocks(Telemetry.phase, ["p" * 200 * scale] * 100)


def fields_of_a_batch(scale):
    batch = {f"field {index}": np.zeros((8, 2)) for index in range(63 * scale)} | {"label": np.zeros(8)}
    return lambda telemetry: list(telemetry.track([batch] * 100))


def batches_of_a_step(scale):
    batches = [[0.0] * 8] * 4096
    taken = iter(range(10**9))
    # Ten passes in every tenth step, or one in each.
    return lambda telemetry: next(taken) % scale or list(telemetry.track(batches * scale))


LIMITS = {
    metric_names: 200,
    metric_names_with_arrays: 20,
    metric_names_one_by_one: 3,
    length_of_metric_names: 500,
    watched_losses: 500,
    timer_names: 30,
    phase_names: 20,
    length_of_phase_names: 100,
    fields_of_a_batch: 100,
    batches_of_a_step: 10,
}


class Warnings(logging.Handler):
    count = 0

    def emit(self, record):
        self.count += 1


def run(work, steps):
    """Gives the seconds a step, the warnings, and the steps in the journal."""
    warnings, log = Warnings(), logging.getLogger("telemetry_callbacks")
    log.addHandler(warnings)
    quiet = {"sinks": [], "print_summary": False, "html_report": False, "system_interval_seconds": None}
    with tempfile.TemporaryDirectory() as folder:
        with Telemetry(log_dir=folder, run_name="run", find_causes=False, **quiet) as telemetry:
            began = time.perf_counter()
            for step in range(steps):
                with telemetry.step(step):
                    work(telemetry)
        seconds = time.perf_counter() - began
        log.removeHandler(warnings)
        return seconds / steps, warnings.count, load_report(telemetry.run_dir).to_dict()["steps"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    rounds = 1 if parser.parse_args().quick else 5
    print(f"{'Limit':<28}{'At it':>10}{'Ten times':>12}{'Ratio':>7}{'Warnings':>10}  Steps journalled")
    for limit, steps in LIMITS.items():
        pairs = [(run(limit(1), steps), run(limit(10), steps)) for _ in range(rounds)]
        within, beyond = (min(results) for results in zip(*pairs, strict=True))
        print(
            f"{limit.__name__.replace('_', ' '):<28}{within[0] * 1e3:7.2f} ms{beyond[0] * 1e3:9.2f} ms"
            f"{beyond[0] / within[0]:7.2f}{beyond[1]:10}  {beyond[2]} of {steps}"
        )


if __name__ == "__main__":
    main()
