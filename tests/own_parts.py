"""A user's own datasets, which draw from every global generator, and keys that name them."""

import random

import numpy as np
import torch
from PIL import Image

V2 = "torchvision.transforms.v2"


class Patches:
    """A bright rectangle on noise, at a new place at every read. Its channel is its class."""

    classes = ("red", "green")

    def __init__(self, count, boxes=False, form="pillow"):
        self.count, self.boxes, self.form = count, boxes, form

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        pixels = np.random.randint(0, 40, (40 + 4 * (index % 3), 64, 3), np.uint8)
        x, y, label = random.randrange(12), int(torch.randint(12, ())), index % 2
        pixels[y : y + 20, x : x + 24, label] = 255
        image = {
            "pillow": Image.fromarray(pixels),
            "array": pixels,
            "tensor": torch.from_numpy(pixels).permute(2, 0, 1) / 255,
        }[self.form]
        target = {"boxes": torch.tensor([[x, y, x + 24, y + 20]]), "labels": torch.tensor([label])}
        return image, target if self.boxes else label


def own_data(boxes=False):
    """In place of TINY_RUN's generated data, with as many images."""
    return tuple(
        f"data.{split}={{_target_:{__name__}.Patches,count:{count},boxes:{boxes}}}"
        for split, count in (("train", 11), ("val", 4))
    )


RANDOM_TRANSFORM = f"data.transform={{_target_:{V2}.RandomAffine,degrees:10,translate:[0.1,0.1]}}"
