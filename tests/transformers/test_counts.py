"""Samples and tokens in the batches that Transformers' own collators make."""

import pytest
import torch
import transformers

from telemetry_callbacks.transformers import TelemetryCallback
from tests.support.accounting import quiet, report
from tests.support.transformers_jobs import tiny_model, trainer

ROWS = [{"input_ids": [2 + (row + 3 * place) % 47 for place in range(8)]} for row in range(80)]


def counted(collator, model=None, **arguments):
    settings = {"per_device_train_batch_size": 8, "num_train_epochs": 1, **arguments}
    job = trainer(TelemetryCallback(**quiet()), model=model, data=ROWS, **settings)
    job.data_collator = collator
    job.train()
    return report()["throughput"]


def padding(rows, label=-100, mask=False):
    ids = torch.tensor([row["input_ids"] + [0] * 24 for row in rows])
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids == 0, label)}
    return batch | (
        {"attention_mask": torch.ones(32, 32).tril().bool().expand(len(rows), 1, 32, 32)} if mask else {}
    )


@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("source", ["labels", "pad_id"])
def test_padding_with_no_mask_or_one_of_four_dimensions(source, mask):
    model = tiny_model()
    model.config.pad_token_id = 0 if source == "pad_id" else None
    figures = counted(lambda rows: padding(rows, -100 if source == "labels" else 0, mask), model)
    assert (figures["samples"], figures["tokens"], figures["padding_fraction"]) == (80, 640, 0.75)
    assert (figures["sources"], figures["guessed"]) == ({"samples": "loader", "tokens": source}, [])


def test_padding_that_nothing_tells_is_a_guess_and_makes_no_finding():
    figures = counted(lambda rows: padding(rows, label=0))
    assert (figures["guessed"], figures["padding_fraction"]) == (["tokens"], None)
    assert any("may include padding" in note for note in report()["notes"])


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("marks", ["position_ids", "flash_attn_kwargs", "seq_idx"])
def test_a_flattened_batch_has_its_sequences(marks, accumulation):
    model = transformers.GPT2LMHeadModel(
        type(tiny_model().config)(**tiny_model().config.to_dict() | {"n_positions": 64})
    )
    collator = transformers.DataCollatorWithFlattening(
        **{"return_position_ids": False, f"return_{marks}": True}
    )
    figures = counted(collator, model, gradient_accumulation_steps=accumulation)
    assert (figures["samples"], figures["tokens"], figures["guessed"]) == (80, 640, [])


def test_sequences_that_were_cut_between_ranks_count_whole(monkeypatch):
    """DeepSpeed is not installed. Its loader gives this rank the first half of each sequence."""
    monkeypatch.setattr(transformers.Trainer, "get_sp_size", lambda self: 2)

    def first_halves(rows):
        ids = torch.tensor([row["input_ids"][:4] for row in rows])
        return {"input_ids": ids, "labels": ids, "position_ids": torch.arange(4).expand_as(ids)}

    figures = counted(first_halves)
    assert (figures["samples"], figures["tokens"]) == (80, 640)
