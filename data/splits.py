"""Deciding which labelled images train and which validate."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from halfstep.data.image_files import IMAGE_SUFFIXES
from halfstep.data.text_files import read_text
from halfstep.errors import InputError, bulleted

_ROLES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "trainval": "trainval",
    "test": "test",
    "testing": "test",
}


class Assignment(NamedTuple):
    train: list[Path]
    val: list[Path]
    notes: list[str]


def name_key(name: str) -> str:
    """A file name as compared: file systems differ in case and in how they store accents."""
    return unicodedata.normalize("NFC", name).casefold()


def assign_splits(
    root: Path, labels: Sequence[Path], files: Sequence[Path], val_fraction: float
) -> Assignment:
    """Split the label files by the dataset's lists, else by its folders, else at random."""
    groups = _by_lists(root, labels, files) or _by_folders(root, labels)
    notes = []
    if unassigned := len(set(labels).difference(*groups.values())):
        if groups.keys() & {"train", "trainval"}:
            notes.append(f"Left out {unassigned:,} labelled images that belong to no split.")
        else:
            groups["train"] = set(labels).difference(*groups.values())

    val = groups.get("val", set())
    train = groups.get("train") or groups.get("trainval", set()) - val
    if not val and len(train) > 1:
        val = hold_out(sorted(train), val_fraction)
        train = train - val
        notes.append(
            f"The dataset has no validation split, so {len(val):,} training images are held out "
            f"(data.val_fraction={val_fraction:g}); every run holds out the same ones."
        )
    if not train or not val:
        raise InputError(
            f"{root}: has {len(train)} training and {len(val)} validation images. "
            "At least one of each is needed."
        )
    if shared := len(train & val):
        notes.append(f"{shared:,} validation images are also trained on, which inflates scores.")
    return Assignment(sorted(train), sorted(val), notes)


def hold_out(labels: list[Path], fraction: float) -> set[Path]:
    """The same ones in every run, and never all."""
    count = min(max(1, round(fraction * len(labels))), len(labels) - 1)
    return {labels[index] for index in np.random.default_rng(0).permutation(len(labels))[:count]}


def role_of(name: str) -> str | None:
    return _ROLES.get(name.lower().rstrip("0123456789_-"))  # train2017 is train


def _by_folders(root: Path, labels: Sequence[Path]) -> dict[str, set[Path]]:
    groups = defaultdict(set)
    for label in labels:
        roles = [role for part in label.relative_to(root).parent.parts if (role := role_of(part))]
        if roles:
            groups[roles[-1]].add(label)
    return dict(groups)


def _by_lists(root: Path, labels: Sequence[Path], files: Sequence[Path]) -> dict[str, set[Path]]:
    lists = [
        file for file in files if file.suffix.lower() == ".txt" and file.stem.lower() in _ROLES
    ]
    # VOC also lists its segmentation and layout tasks under the same names.
    lists = [file for file in lists if file.parent.name.lower() == "main"] or lists
    by_stem = defaultdict(list)
    for label in labels:
        by_stem[name_key(label.stem)].append(label)

    groups = defaultdict(set)
    problems = []
    for file in lists:
        role = _ROLES[file.stem.lower()]
        for number, line in enumerate(read_text(file).splitlines(), start=1):
            entry = line.strip().strip("\"'")
            if not entry or entry.startswith("#"):
                continue
            candidates = next((by_stem[stem] for stem in _stems(entry) if stem in by_stem), None)
            if candidates:
                # Where names repeat, the list's own folder decides, then the folders in its line.
                folders = {*file.parent.parts, *re.split(r"[\\/]", entry)}
                groups[role].add(max(candidates, key=lambda at: len(folders & set(at.parts))))
            elif role != "test":  # Test labels are often withheld, and training reads none.
                problems.append(f"{file}, line {number}: no label file is named '{entry}'.")
    if problems:
        raise InputError(
            f"{root}: its lists name images without labels. Add the label files, or "
            f"remove the lines:\n{bulleted(problems)}"
        )
    return dict(groups)


def _stems(entry: str) -> list[str]:
    """What a list's line may mean: a bare name or a path, perhaps followed by more columns."""
    stems = []
    for text in (entry, re.split(r"[\s,;]", entry)[0]):
        name = name_key(re.split(r"[\\/]", text)[-1])
        stem, _, suffix = name.rpartition(".")
        stems += [name, stem] if f".{suffix}" in {*IMAGE_SUFFIXES, ".xml"} else [name]
    return stems
