"""Seeding a user's dataset and transform, so that a sample's draws depend only on its position."""

import random
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch

_SEARCH_DEPTH = 6  # enough for a Subset of a ConcatDataset whose datasets hold a transform
_LONGEST_SEARCHED_LIST = 64  # A longer one holds samples, not datasets or transforms.


class Seeder:
    """Seeds Python's, NumPy's and torch's global generators, and those of albumentations.

    An albumentations transform has generators of its own, so the objects' attributes are searched
    for any.
    """

    def __init__(self, *objects: Any) -> None:
        self._transforms = list(_albumentations_in(objects, _SEARCH_DEPTH, set()))

    def __call__(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self._transforms:
            # They share one stream. With one seed each, they would all fire or skip together.
            generators = np.random.default_rng(seed), random.Random(f"transforms/{seed}")
            for transform in self._transforms:
                transform.set_random_state(*generators)


def is_albumentations(value: Any) -> bool:
    """It is an optional package, so its classes are known by their module's name."""
    return any(kind.__module__.startswith("albumentations.") for kind in type(value).__mro__)


def _albumentations_in(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    if not depth or id(value) in seen or isinstance(value, type | ModuleType):
        return
    seen.add(id(value))
    if is_albumentations(value) and hasattr(value, "set_random_state"):
        yield value
        return
    members = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", {})
    if members is not value or len(members) <= _LONGEST_SEARCHED_LIST:
        for member in members.values() if isinstance(members, dict) else members:
            yield from _albumentations_in(member, depth - 1, seen)
