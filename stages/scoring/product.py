"""The product of two half-precision matrices, kept in float32."""

from functools import cache

import torch
from torch import Tensor

DIRECT_DEVICES = ("cuda",)
TOLERANCE = 2e-4  # of a trial product, which rounding to half precision would move by over ten times as much


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    """Widening the matrices first gives the same sums, but forgoes a GPU's half-precision units."""
    if left.device.type in DIRECT_DEVICES and _multiplies_directly(left.device, left.dtype):
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left.float(), right.float())


@cache
def _multiplies_directly(device: torch.device, dtype: torch.dtype) -> bool:
    """torch can from version 2.8 on, but not in bfloat16 on a T4 or a V100, and not in every build for ROCm."""
    left, right = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)
    try:
        found = torch.mm(left.to(device), right.to(device).T, out_dtype=torch.float32)
    except (TypeError, RuntimeError):
        return False
    return torch.allclose(found.cpu().double(), left.double() @ right.double().T, rtol=0, atol=TOLERANCE)
