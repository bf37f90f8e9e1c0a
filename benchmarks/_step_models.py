"""Healthy models, from tiny to large. Each entry gives a model whose output is its loss, and a batch."""

import functools
import math

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Scored(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        output = self.network(x)
        return (output if torch.is_tensor(output) else output[0]).float().square().mean()

    def optimizer(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


class Block(nn.Module):
    """A transformer's block, written by hand."""

    def __init__(self, width, heads=4):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.mix, self.up = nn.Linear(width, 3 * width), nn.Linear(width, 4 * width)
        self.out, self.down = nn.Linear(width, width), nn.Linear(4 * width, width)

    def forward(self, x):
        batch, length, width = x.shape
        parts = self.mix(self.norms[0](x)).split(width, dim=2)
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        weights = (q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).reshape(batch, length, width))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class Stack(nn.Module):
    def __init__(self, width, depth, recompute=False):
        super().__init__()
        self.body, self.recompute = nn.ModuleList(Block(width) for _ in range(depth)), recompute

    def forward(self, x):
        for each in self.body:
            x = checkpoint(each, x, use_reentrant=False) if self.recompute else each(x)
        return x


def perceptron(width, depth, batch):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    return Scored(nn.Sequential(*layers)), torch.randn(batch, width)


def convolutions(channels, depth, batch, size):
    layers = [nn.Conv2d(3, channels, 3, padding=1)]
    for _ in range(depth):
        layers += [nn.BatchNorm2d(channels), nn.ReLU(), nn.Conv2d(channels, channels, 3, padding=1)]
    return Scored(nn.Sequential(*layers)), torch.randn(batch, 3, size, size)


def by_hand(width, depth, batch, length, recompute=False):
    return Scored(Stack(width, depth, recompute)), torch.randn(batch, length, width)


def encoder(width, depth, batch, length):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    return Scored(nn.TransformerEncoder(layer, depth)), torch.randn(batch, length, width)


def recurrent(kind, width, batch, length):
    return Scored(kind(width, width, batch_first=True)), torch.randn(batch, length, width)


def embeddings(rows, batch):
    network = nn.Sequential(nn.EmbeddingBag(rows, 64), nn.Linear(64, 8))
    return Scored(network), torch.randint(rows, (batch, 20))


def compiled(made, **options):
    made[0].compile(**options)
    return made


def healthy_models(scale=1):
    """By name. A GPU needs a larger `scale` to be kept busy."""
    return {
        "one tiny layer": lambda: perceptron(4, 1, 4),
        "a tiny perceptron": lambda: perceptron(16, 3, 8),
        "a tiny, deep perceptron": lambda: perceptron(16, 40, 8),
        "a small perceptron": lambda: perceptron(128, 3, 64),
        "a perceptron": lambda: perceptron(512, 3, 128 * scale),
        "a large perceptron": lambda: perceptron(1024 * min(scale, 4), 4, 256 * scale),
        "tiny convolutions": lambda: convolutions(4, 2, 2, 8),
        "convolutions": lambda: convolutions(32, 4, 8 * scale, 32),
        "a tiny transformer by hand": lambda: by_hand(16, 2, 2, 8),
        "a tiny, deep transformer by hand": lambda: by_hand(16, 12, 2, 8),
        "a small transformer by hand": lambda: by_hand(64, 4, 8, 32),
        "a transformer by hand": lambda: by_hand(128 * min(scale, 8), 3, 4 * min(scale, 8), 128),
        "one with recomputation": lambda: by_hand(64, 4, 8 * scale, 64, recompute=True),
        "a tiny encoder": lambda: encoder(16, 6, 2, 8),
        "an encoder": lambda: encoder(128 * min(scale, 8), 2, 8 * min(scale, 8), 64),
        "an LSTM": lambda: recurrent(nn.LSTM, 128, 16 * scale, 50),
        "a small GRU": lambda: recurrent(nn.GRU, 32, 8, 30),
        "embeddings": lambda: embeddings(20_000, 256 * scale),
        "a compiled perceptron": lambda: compiled(perceptron(512, 2, 128 * scale)),
        "a compiled tiny transformer": lambda: compiled(by_hand(16, 2, 2, 8), backend="aot_eager"),
    }


def published_models():
    """By name, for a GPU. Their batches go from those that leave an H100 idle to those that keep it busy."""
    import transformers

    def resnet(batch):
        return Scored(transformers.ResNetModel(transformers.ResNetConfig())), torch.randn(batch, 3, 224, 224)

    def bert(batch):
        network = transformers.BertModel(transformers.BertConfig(num_hidden_layers=6))
        return Scored(network), torch.randint(1000, (batch, 128))

    def llama(batch):
        sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 6}
        config = transformers.LlamaConfig(num_attention_heads=8, use_cache=False, **sizes)
        return Scored(transformers.LlamaModel(config)), torch.randint(1000, (batch, 256))

    batches = {("ResNet-50", resnet): (8, 24, 64), ("BERT", bert): (4, 16, 64), ("Llama", llama): (4, 12, 48)}
    return {
        f"{name}, batches of {size}": functools.partial(make, size)
        for (name, make), sizes in batches.items()
        for size in sizes
    }
