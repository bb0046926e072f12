"""The built-in detection data: generated shapes on a mottled background."""

import colorsys
import zlib
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from halfstep.data.dataset import NORMAL, DetectionDataset, Objects, Split
from halfstep.data.image_files import Size

CLASSES = ["circle", "square", "triangle"]
_SIZE = Size(192, 192)
_SIDE_PIXELS = (44, 96)
_PLACEMENT_TRIES = 4


def generate_shapes(train_images: int, val_images: int) -> DetectionDataset:
    """Generate the same images whatever the run's seed, so that runs can be compared."""
    splits = {}
    for stream, (name, count) in enumerate({"train": train_images, "val": val_images}.items()):
        scenes = _Scenes(stream)
        objects = [scenes.objects(index) for index in range(count)]
        splits[name] = Split.gather(scenes, [_SIZE] * count, objects)
    return DetectionDataset("generated shapes", CLASSES, splits)


@dataclass(frozen=True)
class _Scenes:
    stream: int

    def objects(self, index: int) -> Objects:
        """One to four shapes that do not overlap."""
        rng = np.random.default_rng([self.stream, index, 0])
        boxes = np.empty((0, 4), np.float32)
        for _ in range(_PLACEMENT_TRIES):
            extent = (rng.uniform(*_SIDE_PIXELS) * rng.uniform(0.9, 1.1, 2)).round()
            start = rng.integers(0, np.array(_SIZE) - extent)
            touches = (start < boxes[:, 2:]) & (start + extent > boxes[:, :2])
            if not touches.all(axis=1).any():
                boxes = np.vstack([boxes, [*start, *(start + extent)]], dtype=np.float32)
        labels = rng.integers(len(CLASSES), size=len(boxes))
        return Objects(boxes, labels, np.full(len(boxes), NORMAL, np.uint8))

    def read(self, index: int, at_least: Size) -> Image.Image:
        rng = np.random.default_rng([self.stream, index, 1])
        mottle = Image.fromarray(rng.integers(10, 90, (6, 6, 3), dtype=np.uint8))
        image = mottle.resize(_SIZE, Image.Resampling.BILINEAR)
        draw = ImageDraw.Draw(image)
        boxes, labels, _ = self.objects(index)
        for (x0, y0, x1, y1), label in zip((boxes - [0, 0, 1, 1]).tolist(), labels, strict=True):
            # Colour is random, so only the outline tells the class.
            rgb = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.2, 0.7), rng.uniform(0.8, 1))
            colour = tuple(round(255 * channel) for channel in rgb)
            match CLASSES[label]:
                case "circle":
                    draw.ellipse((x0, y0, x1, y1), fill=colour)
                case "square":
                    draw.rectangle((x0, y0, x1, y1), fill=colour)
                case "triangle":
                    draw.polygon([(x0, y1), (x1, y1), ((x0 + x1) / 2, y0)], fill=colour)
        return image

    def checksum(self, index: int) -> int:
        return zlib.crc32(f"{self.stream}/{index}".encode())

    def path(self, index: int) -> None:
        return None
