"""Models and batches that give a real GPU some work."""

import torch
from torch import nn

DEVICE = "cuda"
OPTIONS = {"run_name": "run", "sinks": [], "html_report": False, "log_every_n_steps": 10}
VOCABULARY, LENGTH = 1000, 128


def perceptron(width=1024, depth=4):
    torch.manual_seed(0)
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers).to(DEVICE)


def weights_of(model):
    return torch.cat([each.detach().flatten().cpu() for each in model.parameters()])


def texts(count):
    """Give padded rows of different lengths, with their masks and labels."""
    chance, rows = torch.Generator().manual_seed(0), []
    for _ in range(count):
        mask = torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH + 1, (), generator=chance)
        ids = torch.randint(3, VOCABULARY, (LENGTH,), generator=chance) * mask
        rows.append({"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)})
    return rows


def tokens_in(rows):
    return sum(int(row["attention_mask"].sum()) for row in rows)
