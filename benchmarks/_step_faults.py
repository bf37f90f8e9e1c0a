"""Faults inside a training step. The line that ends in `# cause` is the right answer."""

import copy
import io
import json
import re
import statistics
import time

import numpy as np
import torch
from torch import nn

WORDS = [f"word{number} of Some Text" for number in range(4000)]
TEXT = " ".join(WORDS * 3)
CONFIG = [{"name": word, "sizes": [1, 2, 3]} for word in WORDS[:1500]]


def loop_over_samples(model, x):
    rows = []
    for row in x.repeat(4, 1):
        rows.append(row[:16].clamp(-1, 1).mul(2).add(1).sum())  # cause


def layer_for_each_sample(model, x):
    with torch.no_grad():
        torch.stack([model.small(row[:16]) for row in x.repeat(2, 1)])  # cause


def loop_over_numbers(model, x):
    total = 0.0
    for number in range(150_000): total += number * 0.5  # fmt: skip  # noqa: E701  # cause


def item_for_each_sample(model, x):
    values = x.flatten()[:3000]
    return [values[index].item() for index in range(len(values))]  # cause


def deep_copy_of_the_model(model, x):
    for _ in range(4):
        copy.deepcopy(model)  # cause


def deep_copy_of_a_config(model, x):
    copy.deepcopy(CONFIG)  # cause


def numpy_sort(model, x):
    values = x.repeat(2, 1).cpu().numpy().ravel()
    np.argsort(values, kind="stable")  # cause


def numpy_ufunc(model, x):
    values = np.resize(x[0].cpu().double().numpy(), 300_000)
    np.logaddexp(values, 0.3)  # cause


def numpy_percentiles(model, x):
    rows = x[:100].cpu().numpy()
    return [np.percentile(row, 90) for row in rows]  # cause


def round_trip_through_lists(model, x):
    torch.tensor(x.tolist())  # cause


def formats_a_tensor(model, x):
    return [str(row[:40]) for row in x[:30]]  # cause


def json_of_the_batch(model, x):
    json.dumps(x[:40].tolist())  # cause


def splits_text(model, x):
    return [word.lower().split()[0].title() for word in WORDS * 6]  # cause


def searches_text(model, x):
    re.findall(r"(\w+)\s+of\s+(\w+)", TEXT)  # cause


def slow_metric(model, x):
    scores = x[:30].flatten().tolist()
    statistics.pstdev(scores)  # cause


def saves_to_memory(model, x):
    for _ in range(2):
        torch.save(model.state_dict(), io.BytesIO())  # cause


def sleeps(model, x):
    time.sleep(0.01)  # cause


def slow_forward_hook(model, x):
    sum(number * number for number in range(150_000))  # cause


def slow_gradient_hook(model, x):
    sorted(WORDS * 12, key=str.lower)  # cause


def in_the_optimizer(model, x):
    return {word: len(word) for word in WORDS * 40}  # cause


# Where each runs, if not in `forward`.
PLACES = {slow_forward_hook: "forward hook", slow_gradient_hook: "backward", in_the_optimizer: "optimizer"}
FAULTS = [
    loop_over_samples,
    layer_for_each_sample,
    loop_over_numbers,
    item_for_each_sample,
    deep_copy_of_the_model,
    deep_copy_of_a_config,
    numpy_sort,
    numpy_ufunc,
    numpy_percentiles,
    round_trip_through_lists,
    formats_a_tensor,
    json_of_the_batch,
    splits_text,
    searches_text,
    slow_metric,
    saves_to_memory,
    sleeps,
    *PLACES,
]


class Faulty(nn.Module):
    """A healthy network with one fault, whose time a stopwatch notes in `faults.seconds`."""

    def __init__(self, fault, width=512):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(512, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.head, self.small = nn.Linear(width, 1), nn.Sequential(nn.Linear(16, 16), nn.Tanh())
        self.faults = Planted(self, fault)
        self.head.register_forward_hook(lambda *_: self.faults("forward hook"))
        self.head.weight.register_hook(lambda _: self.faults("backward"))

    def forward(self, x):
        self.faults.batch = x[:256]
        self.faults("forward")
        return self.head(self.layers(x)).square().mean()

    def optimizer(self):
        optimizer = torch.optim.SGD(self.parameters(), 1e-4)
        optimizer.register_step_post_hook(lambda *_: self.faults("optimizer"))
        return optimizer


class Planted:
    def __init__(self, model, fault):
        self.model, self.fault, self.batch, self.seconds = model, fault, None, []

    def __deepcopy__(self, memo):
        return self

    def __call__(self, place):
        if self.fault is not None and place == PLACES.get(self.fault, "forward"):
            began = time.perf_counter()
            self.fault(self.model, self.batch)
            self.seconds.append(time.perf_counter() - began)
