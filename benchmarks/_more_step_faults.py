"""Ten more faults inside a step, of other kinds than the first twenty."""

import difflib
import hashlib
import inspect
import io
import logging
import pickle
import random
import subprocess
import threading
import zlib

import pandas
import torch

SENTENCE = ["the", "quick", "fox", "jumps", "over", "a", "lazy", "dog", "and", "runs", "far", "away"] * 25
LOG = logging.Logger("planted")
LOG.addHandler(logging.StreamHandler(io.StringIO()))


def hashes_the_weights(model, x):
    data = model.layers[0].weight.detach().cpu().numpy().tobytes() * 4
    hashlib.sha3_256(data).hexdigest()  # cause


def compresses_the_batch(model, x):
    data = pickle.dumps(x[:128].cpu().numpy())
    zlib.compress(data)  # cause


def logs_each_sample(model, x):
    for number in range(800):
        LOG.warning("sample %d of %d", number, len(x))  # cause


def groups_a_table(model, x):
    table = pandas.DataFrame(x[:, :12].cpu().numpy())
    table.groupby(table[0] > 0).describe()  # cause


def compares_texts(model, x):
    difflib.SequenceMatcher(None, SENTENCE, SENTENCE[::-1], autojunk=False).ratio()  # cause


def shuffles_indices(model, x):
    indices = list(range(40_000))
    random.Random(0).shuffle(indices)  # cause


def starts_a_program(model, x):
    subprocess.run(["sleep", "0.005"], check=True)  # cause


def waits_for_an_event(model, x):
    threading.Event().wait(0.006)  # cause


def inspects_the_stack(model, x):
    return [inspect.stack() for _ in range(6)]  # cause


def fills_a_mask_by_element(model, x):
    mask = torch.zeros(40, 40, device=x.device)
    for row in range(40):
        for column in range(40):
            mask[row, column] = row >= column  # cause


MORE_FAULTS = [
    hashes_the_weights,
    compresses_the_batch,
    logs_each_sample,
    groups_a_table,
    compares_texts,
    shuffles_indices,
    starts_a_program,
    waits_for_an_event,
    inspects_the_stack,
    fills_a_mask_by_element,
]
