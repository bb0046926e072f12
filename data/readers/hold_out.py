"""Choosing the images to validate on, from a dataset that has no validation split."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from halfstep.data.readers.file_index import name_key, split_path


class Candidate(NamedTuple):
    path: str
    checksum: int
    label: str = ""  # Each class has its own share held out.


def hold_out(images: Sequence[Candidate], fraction: float, notes: list[str]) -> set[int]:
    """Return the indices of the images whose names hash lowest, and of their exact duplicates.

    A name's hash depends on no other image, so one image more or fewer moves at most one other.
    """
    if held := _lowest_groups(images, [each.checksum for each in images], fraction):
        return held
    if held := _lowest_groups(images, range(len(images)), fraction):
        notes.append("So few images differ that copies of training images validate, too.")
    return held


def hold_out_by_position(images: Sequence[Candidate], fraction: float) -> set[int]:
    """The split of `data.reader_version=1`, which any added or removed image reshuffles."""
    by_label = defaultdict(list)
    for at, image in enumerate(images):
        by_label[image.label].append(at)
    return {
        members[at]
        for members in by_label.values()
        for at in np.random.default_rng(0).permutation(len(members))[: _count(members, fraction)]
    }


def stable_hash(text: str) -> int:
    """A signed 64-bit hash that is the same on every machine and in every process."""
    digest = hashlib.blake2b(name_key(text).encode(errors="backslashreplace"), digest_size=8)
    return int.from_bytes(digest.digest(), signed=True)


def relative_paths(paths: Sequence[str]) -> list[str]:
    """Drop the folders that all paths share, so that it does not matter where a dataset lies."""
    start = len(os.path.commonpath(list({os.path.dirname(path) for path in paths})))
    return [path[start:] for path in paths]


def _lowest_groups(
    images: Sequence[Candidate], group_keys: Sequence[Hashable], fraction: float
) -> set[int]:
    paths = relative_paths([each.path for each in images])
    groups = defaultdict(list)
    for at, key in enumerate(group_keys):
        groups[key].append(at)
    ranked = defaultdict(list)
    for members in groups.values():
        # The shortest name speaks for a group, since a copy's name is usually the longer one.
        first = min(members, key=lambda at: (len(paths[at]), paths[at]))
        rank = stable_hash(split_path(paths[first])[1]), stable_hash(paths[first])
        ranked[images[first].label].append((rank, members))
    held = [
        group for each in ranked.values() for _, group in sorted(each)[: _count(each, fraction)]
    ]
    # A class that consists of copies from other classes must still be trained.
    held_images = {at for group in held for at in group}
    trained = {image.label for at, image in enumerate(images) if at not in held_images}
    return {at for group in held if {images[at].label for at in group} <= trained for at in group}


def _count(items: Sequence[object], fraction: float) -> int:
    """At least one, but never all."""
    return min(max(1, round(fraction * len(items))), len(items) - 1)
