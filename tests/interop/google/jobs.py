"""Hand-made attempts, and Google's real calculator."""

import tempfile
from collections import Counter

from telemetry_callbacks.sinks import Record, RunInfo
from telemetry_callbacks.sinks._cloud_logging import CloudLoggingSink
from telemetry_callbacks.sinks._details import ENDING, TIMELINE, Piece, Row
from tests.support.google_fakes import RESOURCE

EPOCH = 1_700_000_000.0


def run_info(name="job", attempt=1, start_step=0, **more):
    return RunInfo(name, "folder", attempt, start_step, 1, attempt_id=f"token-{attempt}", **more)


def logging_sink(server):
    return CloudLoggingSink(client=server.client, resource=RESOURCE)


class Timeline:
    """An attempt's rows, each written as `(category, seconds)` pairs."""

    def __init__(self, start=EPOCH, step=0, attempt=1):
        self.now, self.step, self.rows = start, step, []
        self.run = run_info(attempt=attempt, start_step=step, start_time=start)

    def row(self, *parts, stride=1):
        pieces = []
        for category, seconds in parts:
            pieces.append(Piece(category, self.now, self.now + seconds))
            self.now += seconds
        self.rows.append(Row(self.step, stride, pieces))
        self.step += stride
        return self

    def steps(self, count, *parts, stride=1):
        for _ in range(count):
            self.row(*parts, stride=stride)
        return self

    def seconds(self):
        totals = Counter()
        for row in self.rows:
            for category, start, end in row.pieces:
                totals[category] += end - start
        return totals

    def records(self, ending=None, rows_each=64):
        parts = [self.rows[first : first + rows_each] for first in range(0, len(self.rows), rows_each)]
        records = [
            Record(TIMELINE, rows[-1].step, rows[-1].pieces[-1].end, {"detail": rows}) for rows in parts
        ]
        return records + ([Record(ENDING, self.step, self.now, {"detail": ending})] if ending else [])

    def send(self, server, ending=None):
        send(logging_sink(server), self.records(ending), self.run)
        return self


def send(sink, records, run=None):
    sink.open(run or run_info())
    try:
        sink.write(records)
    finally:
        sink.close()


class ListLog:
    """Stands in for the Cloud Logging connection of Google's recorder and calculator."""

    def __init__(self, payloads=()):
        self.payloads = list(payloads)

    def write_cloud_logging_entry(self, payload):
        self.payloads.append(payload)

    def read_new_entries(self, *_, **__):
        return list(self.payloads), (None, None), []


def calculate(payloads, name="job", log=None):
    """Goodput in percent, seconds by Google's badput name, and the number of disruptions."""
    from ml_goodput_measurement import goodput

    with tempfile.TemporaryDirectory() as cache:
        calculator = goodput.GoodputCalculator(
            name, "unused", cloud_logger=log or ListLog(payloads), cache_dir=cache, min_step_time=0
        )
        percent, _, _ = calculator.get_job_goodput(include_badput_breakdown=True)
        details = calculator.get_job_goodput_details()
    badput = Counter()
    for kind, seconds in details["badput_time"].items():
        if isinstance(seconds, dict):
            badput.update({f"custom {event}": amount for event, amount in seconds.items()})
        else:
            badput[kind.name] = seconds
    return percent, badput, details["disruption_count"]
