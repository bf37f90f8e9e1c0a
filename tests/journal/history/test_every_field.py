"""The report with summaries equals the report without them, for every kind of record and every field.

The records are made from their types, so a kind or a field that is added later is covered unasked.
"""

import dataclasses
import random
import shutil
from pathlib import Path
from typing import get_args

import pytest
from msgspec import Struct, convert, inspect, structs

from telemetry_callbacks import load_report
from telemetry_callbacks._core import alert_names, categories
from telemetry_callbacks._core import records as r
from telemetry_callbacks._journal import codec, storage, summaries
from telemetry_callbacks._journal.loading import Source, open_run
from telemetry_callbacks._ledger.attempt import Attempt
from telemetry_callbacks._ledger.state import dump_state, layout_of, load_state
from telemetry_callbacks._report.build import report_on
from telemetry_callbacks._report.fleet.row import row_of
from tests.support.long_runs import Job, attempt_records
from tests.support.synthetic import EPOCH

# Those that give a journal its shape come from `attempt_records`. The rest are made up, and put between them.
SHAPING = (r.Start, r.Begin, r.Steps, r.Beat, r.End, r.Window, r.Reduced, r.Carried)
MADE_UP = [kind for kind in get_args(r.JournalRecord) if kind not in SHAPING]
WORDS = [
    text
    for module in (alert_names, categories)
    for name, text in vars(module).items()
    if name.isupper() and isinstance(text, str)
] + ["line", "gpu", "node-0", "node-1", "throttled", "energy_joules", "train/step"] * 5


def made_up(kind, dice, ranks):
    """A value of that `msgspec.inspect` type, in plain types."""

    def part(inner):
        return made_up(inner, dice, ranks)

    match kind:
        case inspect.StructType() if not kind.array_like:
            tag = {kind.tag_field: kind.tag} if kind.tag_field else {}
            own = {field.encode_name: part(field.type) for field in kind.fields}
            return tag | own | ({"rank": dice.randrange(ranks)} if "rank" in own else {})
        case inspect.StructType() | inspect.NamedTupleType():
            return [part(field.type) for field in kind.fields]
        case inspect.TupleType():
            return [part(item) for item in kind.item_types]
        case inspect.ListType() | inspect.VarTupleType():
            return [part(kind.item_type) for _ in range(ranks)]
        case inspect.DictType():
            return {part(kind.key_type): part(kind.value_type) for _ in range(3)}
        case inspect.UnionType():
            return part(dice.choice(kind.types))
        case inspect.LiteralType():
            return dice.choice(kind.values)
    simple = {
        inspect.StrType: lambda: dice.choice(WORDS),
        inspect.IntType: lambda: dice.randrange(1, 10 ** dice.choice([1, 2, 7])),
        inspect.FloatType: lambda: round(dice.uniform(0, 2), 3),
        inspect.BoolType: lambda: dice.random() < 0.5,
        inspect.NoneType: lambda: None,
    }
    return simple[type(kind)]()


def with_all_floats(record, dice):
    """Gives a value to each number that `attempt_records` leaves unset, such as a clock's shift."""
    floats = [field.name for field in structs.fields(record) if field.type in (float, float | None)]
    return structs.replace(record, **{name: dice.random() for name in floats if not getattr(record, name)})


def records_of(seed, number, first, steps):
    """An attempt with every kind of record, and with a pace that is steady, creeps or jumps."""
    dice = random.Random(10 * seed + number)
    job = Job(1 + seed % 2, 1 + seed // 2 % 2, 3, 20, 90, stall_every=dice.choice([25, 170]))
    start = r.Start(r.FORMAT_VERSION, "run", f"{number:012x}", EPOCH + 5000 * number, world_size=job.ranks)
    pace = [lambda _: 1, lambda step: 1 + step / steps, lambda step: 1 + (step > steps / 2)][
        (seed + number) % 3
    ]

    def paced(block):
        times = [round(t * pace(block.step - first + row) / 2) for row, t in enumerate(block.compute)]
        return structs.replace(block, compute=times)

    for record in attempt_records(job, start, first, steps, dice.choice([None, "failed"])):
        if isinstance(record, r.Steps):
            record = paced(record)
        elif isinstance(record, r.Reduced):
            record = structs.replace(record, rows=[paced(block) for block in record.rows])
        elif isinstance(record, r.Window | r.End):
            record = with_all_floats(record, dice)
        yield record
        if isinstance(record, r.Window):
            for kind in MADE_UP[record.step // job.window % 2 :: 2]:
                yield convert(made_up(inspect.type_info(kind), dice, job.ranks), kind)


def everything_in(value):
    """All of an object's state with its exact types, also what is not a declared field."""
    if isinstance(value, Struct):
        return type(value), everything_in(structs.astuple(value))
    if dataclasses.is_dataclass(value):
        names = {field.name for field in dataclasses.fields(value)} | vars(value).keys()
        return type(value), everything_in({name: getattr(value, name) for name in sorted(names)})
    if isinstance(value, dict):
        return type(value), everything_in(list(value.items()))
    return (type(value), [*map(everything_in, value)]) if isinstance(value, list | tuple) else value


def answers(report):
    return report.to_dict(), str(report), row_of(report)


@pytest.mark.parametrize("seed", range(6))
def test_a_fold_that_is_stored_and_taken_up_again_loses_nothing(seed):
    dice = random.Random(seed)
    start, *records = records_of(seed, 1, 0, 200)
    assert set(MADE_UP) <= set(map(type, records))
    whole, resumed = Attempt(start), Attempt(start)
    for record in records:
        for attempt in (whole, resumed):
            attempt.add(load_state(dump_state(record), type(record)))
        if dice.random() < 0.01 or record is records[-1]:
            resumed = load_state(dump_state(resumed), Attempt)
            assert everything_in(resumed) == everything_in(whole)


def test_the_report_is_that_of_the_journals_alone(monkeypatch):
    monkeypatch.setattr(summaries, "TAIL_BYTES", 20_000)
    found = set()
    for seed in range(10):
        dice, first = random.Random(seed), 0
        shutil.rmtree("run", ignore_errors=True)
        for number in range(1, dice.randint(1, 3) + 1):
            steps = dice.choice([40, 300, 700])
            path = Path(storage.file_stem("run", 0, number, f"{number:012x}") + ".jsonl")
            path.parent.mkdir(parents=True, exist_ok=True)
            content = codec.Encoder().encode(list(records_of(seed, number, first, steps)))
            for size in (dice.randrange(len(content) // 4, len(content)), len(content)):
                path.write_bytes(content[:size])
                load_report("run")
            first += dice.randint(steps // 2, steps)
        assert list(Path("run/summary").iterdir())
        with_summaries, run = load_report("run"), open_run(storage.absolute("run"), 2 * EPOCH)
        run.sources = [Source(each.start, each.start_step, each.records) for each in run.sources]
        assert answers(with_summaries) == answers(report_on(run)), seed
        assert with_summaries.to_dict()["skipped_lines"] == 0
        found |= {finding["category"] for finding in with_summaries.to_dict()["findings"]}
    assert found >= {"slowdown", "step_time_creep", "periodic_steps", "straggler_wait", "throttling"}


def test_a_field_deep_inside_an_empty_list_changes_the_stamp():
    def outer(*fields):
        inner = dataclasses.make_dataclass("Inner", fields)
        return dataclasses.make_dataclass("Outer", [("items", dict[str, list[inner | None]])])

    assert (
        layout_of(outer(("a", int)))
        == layout_of(outer(("a", int)))
        != layout_of(outer(("a", int), ("b", int)))
    )
