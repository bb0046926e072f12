"""The small standard datasets, through torchvision's readers."""

import tarfile
from http.client import HTTPException
from pathlib import Path

import numpy as np

from halfstep.data.dataset import ImageArray, ImageDataset
from halfstep.errors import InputError, first_line

_READERS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion_mnist": "FashionMNIST"}


def read_standard_set(name: str, root: Path) -> ImageDataset:
    """Download into `root` unless the files are there. The test split is used for validation."""
    from torchvision import datasets  # a slow import

    reader = getattr(datasets, _READERS[name])
    try:
        parts = [reader(str(root), train=is_train, download=True) for is_train in (True, False)]
    except (OSError, RuntimeError, EOFError, HTTPException, tarfile.TarError) as error:
        raise InputError(
            f"data={name}: is not in {root}, and the download failed ({first_line(error)}). Check "
            "the network; or fetch it elsewhere with torchvision, and set data.root to that folder."
        ) from None
    train, val = (
        ImageArray(np.asarray(part.data)).split(np.asarray(part.targets, np.int64))
        for part in parts
    )
    return ImageDataset(f"{name} in {root}", list(parts[0].classes), {"train": train, "val": val})
