import pytest
import torch
from torch import nn

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._platform.probes.precision import torch_float32_precision


def model(convolutions, linear):
    return nn.Sequential(
        *(nn.Conv2d(1, 1, 1) for _ in range(convolutions)), *(nn.Linear(1, 1) for _ in range(linear))
    )


@pytest.mark.parametrize(
    ("network", "precision", "is_noted"),
    [
        (model(0, 3), "fp32", False),
        (model(3, 0), "tf32", False),
        (model(13, 3), "tf32", True),
        (model(1, 49), "fp32", True),
        (nn.LSTM(1, 1), "tf32", False),
        (nn.Identity(), "fp32", False),
    ],
)
def test_cudnn_layers_run_in_tf32_by_default(network, precision, is_noted):
    notes = []
    assert torch_float32_precision(network, Guard(notes.append)) == precision
    assert len(notes) == is_noted


def test_the_settings_are_followed():
    convolutions, products = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    before = convolutions.fp32_precision, products.fp32_precision
    convolutions.fp32_precision, products.fp32_precision = "ieee", "tf32"
    try:
        assert [torch_float32_precision(model(*layers)) for layers in ((3, 0), (0, 3))] == ["fp32", "tf32"]
    finally:
        convolutions.fp32_precision, products.fp32_precision = before
