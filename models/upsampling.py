"""Nearest-neighbour upsampling that keeps its input's precision."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def upsample(features: Tensor, **target: Any) -> Tensor:
    """Take a `size` or `scale_factor`. CUDA's autocast would use fp32, though values only move."""
    with torch.autocast("cuda", enabled=False) if features.is_cuda else nullcontext():
        enlarged: Tensor = F.interpolate(features, **target)
    return enlarged
