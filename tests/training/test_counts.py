"""Over generated batches and loaders, a count is exact or marked, and never silently wrong."""

import collections
import contextlib
import dataclasses
import itertools
import os
import random
import types

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset

from telemetry_callbacks import Telemetry, load_report
from tests.support.accounting import Keeping, quiet, report
from tests.support.loops import Crash

PAD = 0
SEEDS = int(os.environ.get("COUNT_SEEDS", 2))  # `make soak` tries more


def padded(rows, value=PAD, side="right", extra=0):
    filler = [torch.zeros(max(map(len, rows)) + extra, dtype=torch.long)]
    return pad_sequence([*rows, *filler], True, value, side)[:-1]


def ones(rows):
    return [torch.ones_like(row) for row in rows]


def positions(rows, first=0):
    return torch.cat([torch.arange(len(row)) + first for row in rows])[None]


def flat(rows):
    return torch.cat(rows)[None]


def masked(rows, **how):
    return {"input_ids": padded(rows, **how), "attention_mask": padded(ones(rows), **how)}


def prefixed(part, arrays):
    return {f"{part}_{name}": array for name, array in arrays.items()}


def global_first(rows):
    return [1 + (torch.arange(len(row)) == 0) for row in rows]


def labelled(rows, **how):
    return {"input_ids": padded(rows, extra=3, **how), "labels": padded(rows, -100, extra=3, **how)}


def boundaries(rows):
    return torch.tensor([0, *itertools.accumulate(map(len, rows))])


def with_filler(rows):
    """A packed row that is padded to a fixed multiple, where the positions start again."""
    fill = lambda tensor, value: torch.nn.functional.pad(tensor, (0, 5), value=value)  # noqa: E731
    ids = flat(rows)
    return {"input_ids": fill(ids, PAD), "labels": fill(ids, -100), "position_ids": fill(positions(rows), 0)}


def blocks(rows, attends=True, hidden=False, filler=0):
    """One packed row, marked only by its attention mask. The filler attends to nothing."""
    allowed = torch.block_diag(*(torch.ones(len(row), len(row)).tril() for row in rows))
    allowed = torch.nn.functional.pad(allowed, (0, filler, 0, filler)).bool()
    ids = torch.nn.functional.pad(flat(rows), (0, filler))
    return {"input_ids": ids, "attention_mask": torch.where(allowed, attends, hidden)[None, None]}


class NamesItsEnd:
    """Packs rows two by two, with the last token of each replaced by the end-of-sequence token."""

    pad_token_id, eos_token_id = PAD, 1000

    def __call__(self, rows):
        ended = [torch.cat([row[:-1], torch.tensor([self.eos_token_id])]) for row in rows]
        return masked([torch.cat(ended[start : start + 2]) for start in range(0, len(rows), 2)])


class NamesItsPad:
    pad_token_id = PAD

    def __call__(self, rows):
        return {"input_ids": padded(rows, extra=2)}


# Each gives a batch from the rows. These show their tokens.
TEXT = {
    "mask": masked,
    "mask on the left": lambda rows: masked(rows, side="left"),
    "additive mask": lambda rows: masked(rows) | {"attention_mask": (padded(ones(rows)) - 1) * 1e9},
    "mask that is true for padding": lambda rows: {
        "token_ids": padded(rows, extra=2),
        "padding_mask": padded(rows, extra=2) == PAD,
    },
    "mask for global attention": lambda rows: masked(rows) | {"attention_mask": padded(global_first(rows))},
    "positions that stand still": lambda rows: (
        masked(rows) | {"position_ids": padded([torch.arange(len(row)).clamp(max=4) for row in rows])}
    ),
    "a second text beside the first": lambda rows: (
        masked([row[:2] for row in rows]) | prefixed("negative", masked([row[2:] for row in rows]))
    ),
    "pairs that hold their prompt": lambda rows: (
        prefixed("prompt", masked([row[:1] for row in rows]))
        | prefixed(
            "chosen", masked([row[:2] for row in rows]) | {"labels": padded([row[:2] for row in rows])}
        )
        | prefixed("rejected", masked([row[2:] for row in rows]))
    ),
    "labels": labelled,
    "labels on the left": lambda rows: labelled(rows, side="left"),
    "4-D mask": lambda rows: labelled(rows) | {"attention_mask": torch.ones(len(rows), 1, 5, 5)},
    "pad id": NamesItsPad(),
    "nothing tells the padding": lambda rows: {"input_ids": padded(rows, extra=4)},
    "time first": lambda rows: {name: array.T for name, array in masked(rows).items()},
    "time first with labels": lambda rows: {name: array.T for name, array in labelled(rows).items()},
    "packed": lambda rows: {"input_ids": flat(rows), "position_ids": positions(rows)},
    "packed from 2": lambda rows: {"input_ids": flat(rows), "position_ids": positions(rows, 2)},
    "packed with no row": lambda rows: {"input_ids": flat(rows)[0], "cu_seqlens": boundaries(rows)},
    "packed by boundaries": lambda rows: {"input_ids": flat(rows), "cu_seq_lens_q": boundaries(rows)},
    "packed by the mask": lambda rows: {
        "input_ids": flat(rows),
        "attention_mask": flat([torch.full_like(row, number + 1) for number, row in enumerate(rows)]),
    },
    "packed by blocks": blocks,
    "packed by additive blocks": lambda rows: blocks(rows, 0.0, -1e9, filler=4),
    "packed by blocks where true hides": lambda rows: blocks(rows, False, True, filler=1),
    "packed by an end token": NamesItsEnd(),
    "packed and padded": with_filler,
    "packed with no sign": lambda rows: {"input_ids": flat(rows)},
    "ragged": lambda rows: {"input_ids": [row.tolist() for row in rows]},
    "records": lambda rows: [{"input_ids": row} for row in rows],
    "nested tensor": lambda rows: {"input_ids": torch.nested.nested_tensor(rows, layout=torch.jagged)},
    "two fields": lambda rows: {
        f"{part}_{name}": array
        for part, halves in (("query", [row[:2] for row in rows]), ("passage", [row[2:] for row in rows]))
        for name, array in masked(halves).items()
    },
}
OTHER = {
    "pair": lambda rows: (padded(rows), torch.zeros(len(rows))),
    "square": lambda rows: torch.zeros(len(rows), 8),
    "weights first": lambda rows: {"class_weights": torch.ones(8), "inputs": torch.zeros(len(rows), 3)},
    "time first pair": lambda rows: (padded(rows).T, padded(rows).T),
    "time first and lengths": lambda rows: (padded(rows).T, torch.tensor([len(row) for row in rows])),
    "points": lambda rows: {"points": torch.cat(rows)[:, None], "labels": torch.zeros(len(rows))},
    "points alone": lambda rows: torch.cat(rows)[:, None],
    "images": lambda rows: [torch.zeros(3, len(row), 4) for row in rows],
    "detection": lambda rows: ([torch.zeros(3, len(row)) for row in rows], [{"boxes": row} for row in rows]),
    "two views in one array": lambda rows: torch.zeros(2 * len(rows), 3),
    "packed sequence": lambda rows: pack_sequence(rows, enforce_sorted=False),
    "texts": lambda rows: [str(row) for row in rows],
    "opaque": lambda rows: object(),
}
# Nothing in these agrees with the loader, or tells the padding.
MAY_BE_MARKED = {
    "nothing tells the padding",
    "packed by an end token",
    "packed with no sign",
    "points alone",
    "two views in one array",
}


class Plain:
    def __init__(self, inside):
        self.name, self.inside = "batch", inside


class Slotted:
    __slots__ = ("inside",)

    def __init__(self, inside):
        self.inside = inside

    @property
    def costly(self):
        raise AssertionError("a property of the batch was run")


WRAPPERS = [
    lambda batch: batch,
    lambda batch: {"index": 7, "data": {"inner": batch}},
    lambda batch: (batch, None),
    collections.namedtuple("Named", "inside"),
    dataclasses.make_dataclass("Record", ["inside"]),
    Plain,
    Slotted,
]


class Wrapping:
    def __init__(self, collate, wrap):
        self.collate, self.wrap = collate, wrap
        self.pad_token_id = getattr(collate, "pad_token_id", None)
        self.eos_token_id = getattr(collate, "eos_token_id", None)

    def __call__(self, rows):
        return self.wrap(self.collate(rows))


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Uneven:
    """A batch sampler with no `batch_size`."""

    def __init__(self, count, draw):
        self.ends = sorted({0, count, *draw.sample(range(count), count // 4)})

    def __iter__(self):
        return (list(range(start, end)) for start, end in itertools.pairwise(self.ends))


def make_loader(kind, rows, collate, draw):
    size = draw.choice([1, 2, 3, 4, 8, 8])
    if kind == "sized":
        return DataLoader(rows, size, shuffle=True, collate_fn=collate)
    if kind == "uneven":
        return DataLoader(rows, batch_sampler=Uneven(len(rows), draw), collate_fn=collate)
    if kind in ("stream", "unasked stream"):
        return DataLoader(Stream(rows), size, collate_fn=collate)
    return [collate(rows[start : start + size]) for start in range(0, len(rows), size)]


def text(draw, count):
    """Rows of 3 to 8 tokens, none of which follows itself."""
    return [torch.tensor(draw.sample(range(1, 1000), draw.randint(3, 8))) for _ in range(count)]


def counted(loader, epochs=1, **options):
    with Telemetry(**quiet(log_every_n_steps=4, **options)) as telemetry:
        batches = itertools.chain.from_iterable(telemetry.track(loader) for _ in range(epochs))
        for step, _ in enumerate(batches):
            with telemetry.step(step):
                pass
    return load_report(telemetry.run_dir).to_dict()["throughput"]


@pytest.mark.parametrize("form", [*TEXT, *OTHER])
def test_a_count_is_exact_or_marked(form):
    for seed, kind in itertools.product(
        range(SEEDS), ["sized", "uneven", "stream", "unasked stream", "list"]
    ):
        draw = random.Random(f"{form} {kind} {seed}")
        torch.manual_seed(seed)
        rows = text(draw, draw.randint(5, 30))
        loader = make_loader(kind, rows, Wrapping((TEXT | OTHER)[form], draw.choice(WRAPPERS)), draw)
        epochs = draw.choice([1, 2])
        # Without the patch, a stream tells as little as one with workers does.
        figures = counted(loader, epochs, run_name=f"{kind}-{seed}", patch_torch=kind != "unasked stream")
        truth = {
            "samples": epochs * len(rows),
            "tokens": epochs * sum(map(len, rows)) if form in TEXT else None,
        }
        for name, true_count in truth.items():
            is_marked = name in figures["guessed"] or figures[name] is None
            assert figures[name] == true_count or is_marked, (seed, kind, name, true_count, figures[name])
            # Marking everything would pass too. With a sampler to ask, the count must be known.
            if kind in ("sized", "uneven", "stream") and form not in MAY_BE_MARKED and form != "ragged":
                assert (figures[name], name in figures["guessed"]) == (true_count, False), (seed, kind, name)


@pytest.mark.parametrize(("form", "count", "size"), [("mask", 5, 8), ("time first", 5, 8), ("images", 16, 3)])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_streams_short_batch_is_not_taken_for_a_full_one(form, count, size, workers):
    rows = [torch.arange(1, 9) + 10 * number for number in range(count)]  # as long as a full batch
    figures = counted(DataLoader(Stream(rows), size, collate_fn=(TEXT | OTHER)[form], num_workers=workers))
    is_marked = "samples" in figures["guessed"]
    assert (figures["samples"], is_marked) == (count, False) or (workers and is_marked)


def test_a_tuple_as_long_as_the_batch_does_not_hide_that_time_comes_first():
    rows = text(random.Random(0), 10)
    figures = counted(DataLoader(rows, 1, collate_fn=lambda rows: (TEXT["time first with labels"](rows),)))
    assert (figures["tokens"], figures["guessed"]) == (sum(map(len, rows)), [])


def test_the_sampler_is_asked_across_workers_and_the_order_is_unchanged():
    rows, orders = text(random.Random(0), 40), []
    for enabled in (False, True):
        torch.manual_seed(0)
        sampler = Uneven(len(rows), random.Random(0))
        loader = DataLoader(rows, batch_sampler=sampler, collate_fn=OTHER["time first pair"], num_workers=2)
        with Telemetry(**quiet(enabled=enabled)) as telemetry:
            for step, batch in enumerate(telemetry.track(loader)):
                with telemetry.step(step):
                    orders.append((enabled, batch[0].tolist(), torch.rand(()).item()))
    assert [each[1:] for each in orders if each[0]] == [each[1:] for each in orders if not each[0]]
    figures = report()["throughput"]
    assert (figures["samples"], figures["sources"], figures["guessed"]) == (40, {"samples": "loader"}, [])


def test_samples_that_the_collate_function_drops_are_not_counted():
    def collate(rows):
        return torch.tensor([[row, row, row] for row in rows if row % 10 != 9])

    figures = counted(DataLoader(range(40), 8, collate_fn=collate))
    assert (figures["samples"], figures["guessed"]) == (36, [])


def test_a_change_after_a_long_dispute_with_the_loader_is_seen():
    def collate(rows):
        """Two views of each sample at first, then one view of all but one."""
        return torch.ones(2 * len(rows) if rows[0] < 160 else len(rows) - 1, 3)

    figures = counted(DataLoader(range(200), 8, collate_fn=collate))
    assert (figures["samples"], figures["guessed"]) == (160 + 5 * 7, ["samples"])


def test_rows_that_the_dataset_packed_count_as_their_sequences():
    row = {"input_ids": torch.arange(1, 11), "position_ids": torch.tensor([0, 1, 2, 0, 1, 0, 1, 2, 3, 4])}
    figures = counted(DataLoader([row] * 10, 4))
    assert (figures["samples"], figures["tokens"], figures["sources"]["samples"]) == (30, 100, "boundaries")


@pytest.mark.parametrize("kind", [torch.Tensor.clone, torch.Tensor.numpy])
@pytest.mark.parametrize(("attends", "hidden"), [(True, False), (1, 0), (0.0, -torch.inf), (False, True)])
def test_rows_that_the_dataset_packed_under_a_block_mask_count_as_their_sequences(kind, attends, hidden):
    row = blocks([torch.arange(1, 4), torch.arange(4, 6), torch.arange(6, 11)], attends, hidden, filler=2)

    def collate(rows):
        return {name: kind(torch.cat([row[name] for row in rows])) for name in row}

    figures = counted(DataLoader([row] * 50, 4, collate_fn=collate))
    assert (figures["samples"], figures["tokens"], figures["guessed"]) == (150, 500, [])


def test_a_mask_that_cannot_be_read_marks_the_samples():
    def collate(rows):
        return {"input_ids": torch.stack(rows), "attention_mask": types.SimpleNamespace(shape=(4, 1, 9, 9))}

    figures = counted(DataLoader([torch.arange(9)] * 16, 4, collate_fn=collate))
    assert (figures["samples"], figures["guessed"]) == (16, ["samples"])


@pytest.mark.parametrize(
    ("inputs", "tokens"),
    [
        ({"input_values": torch.ones(40)}, None),
        ({"input_features": torch.ones(8, 40), "decoder_input_ids": torch.arange(6)}, None),
        ({"waveforms": torch.ones(40)}, None),
        ({"inputs_embeds": torch.ones(40, 8)}, 16 * 30),
        ({"input_ids": torch.arange(3, 43), "input_features": torch.ones(8, 90)}, 16 * 30),
    ],
)
def test_a_mask_over_a_sound_counts_no_tokens(inputs, tokens):
    row = inputs | {"attention_mask": (torch.arange(40) < 30).long(), "labels": torch.arange(6)}
    figures = counted(DataLoader([row] * 16, 4))
    assert (figures["samples"], figures["tokens"]) == (16, tokens)


class Documents:
    """Rows of 24 tokens, from a dataset that holds its tokenizer."""

    def __init__(self, rows, chat_template=None, **others):
        self.tokenizer = types.SimpleNamespace(eos_token_id=2, chat_template=chat_template)
        self.rows, self.others = rows, others

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        ids = torch.tensor([*self.rows[index], *[PAD] * 24][:24])
        return {"input_ids": ids, "attention_mask": (ids != PAD).long(), **self.others}


def test_rows_that_only_an_end_token_divides_are_marked_and_others_are_not():
    draw = random.Random(0)

    def document(length):
        return [*draw.sample(range(3, 100), length - 1), 2]

    stream = [token for _ in range(200) for token in document(draw.randint(5, 12))]
    few = [token for _ in range(240) for token in [*draw.choices(range(3, 12), k=draw.randint(2, 6)), 2]]
    single = [document(draw.randint(5, 24)) for _ in range(600)]
    whole = [document(8) + document(8) + document(8) for _ in range(40)]
    turns = [document(4) + document(draw.randint(3, 20)) for _ in range(40)]
    packed = {
        "whole": Documents(whole),
        "cut": Documents([stream[start : start + 24] for start in range(0, 960, 24)]),
        "cut, of few words": Documents([few[start : start + 24] for start in range(0, 960, 24)]),
        "packed chats": Documents(whole, "{{ turns }}"),
        "late": Documents(single[:400] + whole * 4),
    }
    unpacked = {
        "single": Documents(single),
        "random": Documents([draw.choices(range(1, 50), k=24) for _ in range(600)]),
        "one random row": Documents([[5, 2, 7, 9] + [draw.randint(3, 50) for _ in range(20)]] * 600),
        "chats": Documents(turns, "{{ turns }}"),
        "pairs with a class": Documents(turns, labels=1),
    }
    for name, dataset in (packed | unpacked).items():
        figures = counted(DataLoader(dataset, 4), run_name=name)
        assert (figures["samples"], figures["tokens"]) == (len(dataset), sum(map(len, dataset.rows))), name
        assert figures["guessed"] == (["samples"] if name in packed else []), name


@pytest.mark.parametrize("later", ["packed by the mask", "packed by blocks", "labels", "packed"])
def test_a_change_of_form_after_many_usual_batches_is_seen(later):
    rows, calls = text(random.Random(0), 160), itertools.count()
    figures = counted(
        DataLoader(rows, 4, collate_fn=lambda rows: TEXT["mask" if next(calls) < 20 else later](rows))
    )
    assert (figures["samples"], figures["tokens"], figures["guessed"]) == (160, sum(map(len, rows)), [])


@pytest.mark.parametrize("has_labels", [True, False])
def test_a_pad_id_that_also_ends_sequences(has_labels):
    class Collate:
        pad_token_id = eos_token_id = PAD

        def __call__(self, rows):
            ended = [torch.cat([row, torch.tensor([PAD])]) for row in rows]
            return labelled(ended) if has_labels else {"input_ids": labelled(ended)["input_ids"]}

    rows = text(random.Random(0), 20)
    figures = counted(DataLoader(rows, 4, collate_fn=Collate()))
    assert figures["tokens"] == sum(map(len, rows)) + 20
    assert figures["guessed"] == ([] if has_labels else ["tokens"])


def test_a_guess_is_in_the_summary_and_an_option_settles_it(capsys):
    loader = DataLoader(range(16), 8, collate_fn=lambda rows: {"input_ids": torch.zeros(16, 32).long()})
    assert counted(loader, print_summary=True)["sources"] == {"samples": "disputed", "tokens": "guess"}
    summary = " ".join(capsys.readouterr().out.split())
    assert "The samples and tokens are a guess" in summary
    assert "The loader gave a batch 8 samples, but its likeliest axis is 16 long" in summary
    figures = counted(loader, run_name="told", samples_per_batch=16, tokens_per_batch=100)
    assert (figures["sources"], figures["guessed"]) == ({"samples": "option", "tokens": "option"}, [])


@pytest.mark.parametrize(
    ("batch", "drawn", "keys"),
    [
        (masked(text(random.Random(0), 16), extra=3), 8, {"guessed/perf/total_samples", "perf/total_tokens"}),
        ({"input_ids": torch.zeros(8, 32).long()}, 8, {"perf/total_samples", "guessed/perf/total_tokens"}),
        (torch.zeros(8, 3), None, {"perf/total_samples", "perf/samples_are_guessed"}),
    ],
)
def test_sinks_get_no_guess_unmarked(batch, drawn, keys):
    sink = Keeping()
    counted(DataLoader(range(64), drawn, collate_fn=lambda rows: batch), sinks=[sink])
    sent = {key for record in sink.records for key in record.values}
    assert {key for key in sent if "perf/total_" in key or key.endswith("guessed")} == keys
    assert {"guessed/" in key for key in sent if key.endswith("samples_per_sec")} == {
        "guessed/perf/total_samples" in keys
    }


def test_tokens_that_many_steps_do_not_show_are_marked():
    figures = counted([masked(text(random.Random(0), 4))] * 24 + [{"pixels": torch.zeros(4, 3)}] * 16)
    assert "tokens" in figures["guessed"]
    assert any("tokens of 40% of the steps could not be counted" in note for note in report()["notes"])


def test_a_restart_takes_back_the_tokens_of_the_steps_that_were_lost(clock):
    batches = [masked([torch.arange(1, 2 + step)] * 2) for step in range(40)]
    for start, end in ((0, 32), (12, 40)):
        with contextlib.suppress(Crash), Telemetry(**quiet(log_every_n_steps=4)) as telemetry:
            for step, _ in enumerate(telemetry.track(batches[start:end]), start):
                with telemetry.step(step):
                    clock.sleep(1)
            if end < 40:
                raise Crash
    assert report()["throughput"]["tokens"] == 2 * sum(range(1, 41))


@pytest.mark.parametrize("has_loader", [True, False])
@pytest.mark.parametrize("growth", ["at once", "steadily", "none"])
def test_batches_that_grow_are_no_slowdown(clock, has_loader, growth):
    def side(step):
        return 20 + step // 20 if growth == "steadily" else 30 if step >= 200 else 20

    def images(rows):
        length = 20 if growth == "none" else side(rows[0] // 4)
        return torch.empty(4, 3, length, length), torch.empty(4)

    loader = DataLoader(range(1600), 4, collate_fn=images)
    with Telemetry(**quiet()) as telemetry:
        for step, _ in enumerate(telemetry.track(loader if has_loader else list(loader))):
            with telemetry.step(step):
                clock.sleep(side(step) ** 2 / 4000)
    assert [each["category"] for each in report()["findings"]] == (["slowdown"] if growth == "none" else [])


def test_zipped_loaders_are_each_held_against_their_own_sampler():
    labelled, unlabelled = DataLoader(torch.zeros(20, 3), 4), DataLoader(torch.zeros(38, 5), 8)
    with Telemetry(**quiet()) as telemetry:
        for step, _ in enumerate(zip(telemetry.track(labelled), telemetry.track(unlabelled), strict=True)):
            with telemetry.step(step):
                pass
    figures = report()["throughput"]
    assert (figures["samples"], figures["guessed"]) == (58, [])


def test_a_loader_inside_a_progress_bar_is_still_asked():
    from tqdm import tqdm

    figures = counted(tqdm(DataLoader(torch.zeros(20, 8), 8), disable=True))
    assert (figures["samples"], figures["sources"]) == (20, {"samples": "loader"})


def samples_of(loop):
    """Runs `loop(track, step)` over batches of 4."""
    with Telemetry(**quiet()) as telemetry:
        numbers = itertools.count()

        def step():
            with telemetry.step(next(numbers)):
                pass

        loop(lambda batches: telemetry.track(DataLoader(torch.ones(4 * batches, 3), 4)), step)
    return report()["throughput"]["samples"]


def skips_bad_batches(track, step):
    for index, _ in enumerate(track(40)):
        if index not in (10, 11, 25, 30):
            step()


def validates_with_no_phase(track, step):
    for _ in range(3):
        for _ in track(12):
            step()
        for _ in track(5):
            pass


def gathers_more_batches_later(track, step):
    batches = iter(track(36))
    for count in [2] * 6 + [4] * 6:
        list(itertools.islice(batches, count))
        step()


def draws_on_a_second_loader_now_and_then(track, step):
    others = iter(track(6))
    for index, _ in enumerate(track(30)):
        if index % 5 == 4:
            next(others)
        step()


@pytest.mark.parametrize(
    "loop",
    [
        skips_bad_batches,
        validates_with_no_phase,
        gathers_more_batches_later,
        draws_on_a_second_loader_now_and_then,
    ],
)
def test_only_the_batches_that_fed_a_step_are_counted(loop):
    assert samples_of(loop) == 36 * 4 and not report()["throughput"]["guessed"]


def test_batches_that_were_skipped_before_the_first_step_mark_the_count():
    def skips_half_an_epoch(track, step):
        for index, _ in enumerate(track(40)):
            if index >= 20:
                step()

    samples_of(skips_half_an_epoch)
    assert report()["throughput"]["guessed"] == ["samples"]
