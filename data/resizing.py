"""Antialiased bilinear resizing of uint8 images, in two versions that differ by a grey level."""

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from halfstep.data.canvas import Pixels
from halfstep.data.image_files import Size


def resize_for_inference(image: Image.Image, size: Size) -> Pixels:
    """Pillow's. A saved model's scores and predictions depend on these exact pixels."""
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))


def resize_for_training(pixels: Pixels, size: Size) -> Pixels:
    """torch's, which is several times as fast. The array must be writable, but is only read."""
    if pixels.shape[:2] == (size.height, size.width):
        return pixels
    planes = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    resized = F.interpolate(planes, (size.height, size.width), mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def mirror(pixels: Pixels) -> Pixels:
    """Flip left and right. NumPy would copy three bytes at a time."""
    return torch.from_numpy(pixels).flip(1).numpy()
