"""Turning a caller's NumPy arrays and tensors into images."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from halfstep.data.pixel_range import PixelRange, choose_range, measure, to_8_bits
from halfstep.errors import InputError

log = logging.getLogger(__name__)

_CHANNELS = (1, 3, 4)  # grey, RGB, RGBA
_MAX_OVERSHOOT = 0.25  # Bicubic resizing leaves floats a little outside 0..1.


def as_image(given: object, name: str, pixel_range: PixelRange) -> Path | Image.Image:
    """uint8 is taken as it is. Other types are scaled by the model's range, or else from 0..1."""
    if isinstance(given, Image.Image):
        return given
    if isinstance(given, str | os.PathLike):
        return Path(given)
    if not isinstance(given, np.ndarray | Tensor):
        raise InputError(
            f"{name}: is a {type(given).__name__}. Give a path, Pillow image, array or tensor."
        )
    values = _channels_last(given, name)
    if values.dtype != np.uint8:
        values = to_8_bits(values, _range_of(values, name, pixel_range))
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def _channels_last(array: NDArray[Any] | Tensor, name: str) -> NDArray[Any]:
    """Where a shape could be either, a tensor has its channels first, and an array last."""
    if isinstance(array, Tensor):
        array = array.detach().cpu()
        values, axes = (array.float() if array.dtype == torch.bfloat16 else array).numpy(), (0, 2)
    else:
        values, axes = array, (2, 0)
    if values.size and values.ndim == 2:
        return values[..., None]
    for axis in axes:
        if values.size and values.ndim == 3 and values.shape[axis] in _CHANNELS:
            return np.moveaxis(values, axis, 2)
    raise InputError(
        f"{name}: has the shape {values.shape}. An RGB image is (H, W, 3) or (3, H, W), and a grey "
        "one (H, W)."
    )


def _range_of(values: NDArray[Any], name: str, pixel_range: PixelRange) -> tuple[float, float]:
    if values.dtype.kind not in "uif":
        raise InputError(f"{name}: holds {values.dtype}. Give uint8, or floats from 0 to 1.")
    if isinstance(pixel_range, tuple):
        for note in choose_range(np.array([measure(values)]), pixel_range, lambda _: name).notes:
            log.warning(note)
        return pixel_range
    low, high = values.min(), values.max()
    if values.dtype.kind == "f" and low >= -_MAX_OVERSHOOT and high <= 1 + _MAX_OVERSHOOT:
        return 0.0, 1.0
    raise InputError(
        f"{name}: holds {values.dtype} from {low:g} to {high:g}. Give uint8, or floats from 0 to 1 "
        "that are not normalised; or load the model with 'data.pixel_range=[BLACK,WHITE]'."
    )
