"""Dense peak FLOP/s of one device as a framework sees it. `docs/hardware.md` spells out the sources."""

from __future__ import annotations

import re
from typing import NamedTuple

PRECISIONS = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8")


class Part(NamedTuple):
    """One model of accelerator: how to match its name, its peak at each precision, and the sources."""

    label: str
    pattern: str  # matches the whole name, without the maker's
    teraflops: tuple[float | None, ...]  # by precision; None where the part lacks it or no source gave it
    sources: str


# Where a source gives only bf16 for a GPU, fp16 repeats it: the matrix units run both at one rate.
NA = None
PARTS = [
    Part("GB300", r"GB300", (NA, NA, NA, 2500, 2500, NA), "torchtitan"),
    Part("GB200", r"GB200", (NA, 80, 1250, 2500, 2500, 5000), "ml-engineering"),
    Part("B300", r"B300( SXM6.*)?", (NA, NA, NA, 2250, 2250, NA), "torchtitan"),
    Part("B200", r"B200", (NA, 80, 1125, 2250, 2250, 4500), "ml-engineering"),
    Part("GH200", r"GH200( \d+GB?)?( HBM3e?)?", (NA, 67, 494.5, 989, 989, 1979), "ml-engineering"),
    Part("H200 SXM", r"H200( SXM.*)?", (67, 67, 494.5, 989, 989, 1979), "ml-engineering, Composer"),
    Part("H200 NVL", r"H200 NVL", (NA, NA, NA, 836, 836, NA), "nanochat"),
    Part(
        "H100 SXM", r"H100[ -](80GB HBM3|SXM.*)", (67, 67, 494.5, 989, 989, 1979), "ml-engineering, Composer"
    ),
    Part("H100 NVL", r"H100 NVL", (NA, NA, NA, 835, 835, NA), "torchtitan"),
    Part("H100 PCIe", r"H100 PCIe", (51, 51, 378, 756, 756, 1513), "ml-engineering, Composer"),
    Part("H20", r"H20(-3e)?", (NA, NA, NA, 148, 148, NA), "torchtitan"),
    Part("A100", r"A100([ -](SXM4|PCIe|[48]0GB))*", (19.5, 19.5, 156, 312, 312, NA), "Composer"),
    Part("A800", r"A800([ -](SXM4|PCIe|[48]0GB))*", (NA, NA, NA, 312, 312, NA), "nanochat"),
    Part("A40", r"A40", (NA, 37.4, 74.8, 149.7, 149.7, NA), "Lightning, nanochat"),
    Part("A30", r"A30", (NA, NA, NA, 165, 165, NA), "nanochat"),
    Part("A10", r"A10", (NA, 31.2, 62.5, 125, 125, NA), "Composer"),
    Part("A10G", r"A10G", (NA, NA, NA, 70, 70, NA), "public training code"),
    Part("L40S", r"L40S", (NA, 91.6, 183, 362, 362, 733), "ml-engineering"),
    Part("L40", r"L40", (NA, 90.5, 90.5, 181, 181, NA), "Lightning"),
    Part("L4", r"L4", (NA, 30.3, 60, 121, 121, NA), "Lightning"),
    Part("T4", r"T4", (NA, 8.1, NA, 65, NA, NA), "Composer"),
    Part("V100 SXM", r"V100-SXM2-.*", (7.8, 15.7, NA, 125, NA, NA), "Composer"),
    Part("V100 PCIe", r"V100-PCIE-.*", (7, 14, NA, 112, NA, NA), "Composer"),
    Part("V100S", r"V100S-PCIE-.*", (8.2, 16.4, NA, 130, NA, NA), "Composer"),
    Part("RTX A6000", r"RTX A6000", (NA, 38.7, 77.4, 154.8, 154.8, NA), "Lightning, llm.c"),
    Part("RTX 5090", r"RTX 5090", (NA, NA, NA, 209.5, 209.5, NA), "nanochat"),
    Part("RTX 4090", r"RTX 4090", (NA, 82.6, 82.6, 165.2, 165.2, 330.3), "Lightning, llm.c"),
    Part("RTX 3090", r"RTX 3090", (NA, 35.6, 35.6, 71, 71, NA), "Lightning, llm.c"),
    Part("MI355X", r"MI355X", (NA, NA, NA, 2500, 2500, NA), "torchtitan"),
    Part("MI350X", r"MI350X", (NA, NA, NA, 2300, 2300, NA), "torchtitan"),
    Part("MI325X", r"MI325X", (163.4, 163.4, 653.7, 1307.4, 1307.4, 2614.9), "ROCm, ml-engineering"),
    Part("MI300X", r"MI300X", (163.4, 163.4, 653.7, 1307.4, 1307.4, 2614.9), "ROCm"),
    Part("MI300A", r"MI300A", (NA, NA, NA, 980.6, 980.6, NA), "nanochat"),
    # Each of these modules is two devices. "MI250X/MI250", a name that fits both, gets no peak.
    Part("MI250X, one die", r"MI250X", (NA, NA, NA, 191.5, 191.5, NA), "ml-engineering"),
    Part("MI250, one die", r"MI250", (45.25, 45.25, NA, 181.05, 181.05, NA), "ROCm"),
    # By default a TPU multiplies float32 arrays in bfloat16, so those have the same peak.
    Part("TPU7x, one core", r"TPU ?v?7x?", (NA, 1153.5, 1153.5, NA, 1153.5, 2300), "torchtitan, JAX"),
    Part("TPU v6e", r"TPU v6(e| lite)", (NA, 918, 918, NA, 918, 918), "torchtitan, JAX"),
    Part("TPU v5p", r"TPU v5p?", (NA, 459, 459, NA, 459, NA), "JAX"),
    Part("TPU v5e", r"TPU v5(e| lite)", (NA, 197, 197, NA, 197, NA), "JAX"),
    Part("TPU v4", r"TPU v4", (NA, 275, 275, NA, 275, NA), "JAX"),
    Part("TPU v3, one core", r"TPU v3", (NA, 61.5, 61.5, NA, 61.5, NA), "Lightning"),
    Part("TPU v2, one core", r"TPU v2", (NA, 22.5, 22.5, NA, 22.5, NA), "Lightning"),
]

_MAKERS = re.compile(r"^((NVIDIA|Tesla|GeForce|AMD|Radeon|Instinct) )+| OAM$", re.IGNORECASE)
# Asking these for TF32 changes nothing: they go on in FP32.
_WITHOUT_TF32 = ("T4", "V100", "MI250")


def peak_flops(device_name: str, precision: str) -> float | None:
    """Give a device's dense peak FLOP/s at a precision.

    It is None for an unknown part or precision, and for a slice of a part, as with MIG or a virtual GPU.
    """
    name = _MAKERS.sub("", device_name.strip())
    if precision not in PRECISIONS or "MIG" in name:
        return None
    for part in PARTS:
        if re.fullmatch(part.pattern, name, re.IGNORECASE):
            if precision == "tf32" and part.label.startswith(_WITHOUT_TF32):
                precision = "fp32"
            teraflops = part.teraflops[PRECISIONS.index(precision)]
            return None if teraflops is None else teraflops * 1e12
    return None
