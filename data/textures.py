"""The built-in classification data: generated textures, whose colour is unrelated to the class."""

import numpy as np

from halfstep.data.dataset import ImageArray, ImageDataset, ImageSplit

CLASSES = ["checks", "diagonals", "dots", "horizontals", "rings", "verticals"]
_SIDE = 32
_WAVELENGTH_PIXELS = (6, 11)
_NOISE = 12


def generate_textures(train_images: int, val_images: int) -> ImageDataset:
    splits = {"train": _split(0, train_images), "val": _split(1, val_images)}
    return ImageDataset("generated textures", CLASSES, splits)


def _split(stream: int, count: int) -> ImageSplit:
    labels = np.arange(count) % len(CLASSES)
    pixels = np.empty((count, _SIDE, _SIDE, 3), np.uint8)
    for index, label in enumerate(labels):
        rng = np.random.default_rng([stream, index])
        grid = np.mgrid[:_SIDE, :_SIDE] - rng.uniform(0, _SIDE, (2, 1, 1))
        y, x = grid * 2 * np.pi / rng.uniform(*_WAVELENGTH_PIXELS)
        waves = (
            np.sign(np.sin(x / 1.5) * np.sin(y / 1.5)),
            np.sin((x + rng.choice([-1, 1]) * y) / np.sqrt(2)),
            np.sign(np.cos(x) + np.cos(y) - 1),
            np.sin(y),
            np.sin(np.hypot(x, y)),
            np.sin(x),
        )
        # Colours vary no more than MoCo's jitter does, or it would learn them and nothing else.
        base, swing = rng.uniform(95, 160) + rng.uniform(-4, 4, 3), rng.uniform(20, 40)
        noise = rng.normal(0, _NOISE, (_SIDE, _SIDE, 3))
        pixels[index] = (base + swing * waves[label][..., None] + noise).clip(0, 255)
    return ImageArray(pixels).split(labels)
