"""Colour augmentation: drawn per sample as one affine map of RGB, applied on the device."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_LUMA = np.tile([0.299, 0.587, 0.114], (3, 1))
_GREY_AXIS_CROSS = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)


def draw_colour_map(
    rng: np.random.Generator, brightness: float, contrast: float, saturation: float, hue: float
) -> NDArray[np.float32]:
    """Draw a (3, 4) affine map. `hue` is in turns; the other factors vary by 1 ± their value."""
    gain, spread, chroma = 1 + rng.uniform(-1, 1, 3) * (brightness, contrast, saturation)
    angle = 2 * math.pi * rng.uniform(-hue, hue)
    hue_rotation = (
        math.cos(angle) * np.eye(3) + (1 - math.cos(angle)) / 3 + math.sin(angle) * _GREY_AXIS_CROSS
    )
    saturate = chroma * np.eye(3) + (1 - chroma) * _LUMA
    offset = np.full((3, 1), (1 - spread) / 2)  # Contrast pivots on mid-grey.
    return np.hstack([gain * spread * saturate @ hue_rotation, offset], dtype=np.float32)


def to_network_input(images: Tensor, colour_maps: Tensor | None = None) -> Tensor:
    """(N, H, W, 3) uint8 → (N, 3, H, W) fp32 in 0..1, channels-last, through (N, 3, 4) maps."""
    pixels = images.float() / 255
    if colour_maps is not None:
        matrices, offsets = colour_maps.transpose(1, 2).split(3, dim=1)
        with torch.autocast(images.device.type, enabled=False):
            mapped = torch.baddbmm(offsets, pixels.flatten(1, 2), matrices)
        pixels = mapped.clamp_(0, 1).view(images.shape)
    return pixels.permute(0, 3, 1, 2)
