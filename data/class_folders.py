"""Reading images that lie in one folder a class, or in a folder with no classes."""

import os
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np

from halfstep.data.dataset import ImageFiles
from halfstep.data.image_files import is_image, read_size, walk_files
from halfstep.data.image_sets import ImageDataset, ImageSplit
from halfstep.data.splits import hold_out, role_of
from halfstep.errors import InputError, bulleted

_NO_CLASS = ""
_MOST_WATCHED = 1_000  # unlabelled images whose features are watched for a collapse

ByClass = dict[str, list[Path]]


def read_class_folders(root: Path, val_fraction: float) -> ImageDataset:
    files = [file for file in walk_files(root) if is_image(file)]
    if not files:
        raise InputError(f"{root}: holds no images. Name a folder with one subfolder a class.")
    by_role, notes = _by_role(files)
    train = _by_class(by_role["train"])
    classes = sorted(train.keys() - {_NO_CLASS})
    if len(classes) < 2:
        watched = by_role["train"][:: max(1, len(by_role["train"]) // _MOST_WATCHED)]
        splits = (_to_split({_NO_CLASS: each}, [_NO_CLASS]) for each in (by_role["train"], watched))
        return ImageDataset(f"{root} (unlabelled)", [], next(splits), next(splits), notes)

    val = _validation(by_role, classes, notes)
    if not val:
        held = {name: hold_out(train[name], val_fraction) for name in classes}
        val = {name: sorted(each) for name, each in held.items() if each}
        train |= {name: sorted(set(train[name]) - held[name]) for name in classes}
        notes.append(
            f"The dataset has no validation split, so {val_fraction:.0%} of each class is held out "
            "(data.val_fraction); every run holds out the same images."
        )
    if not val:
        raise InputError(f"{root}: has one image a class, which leaves none to validate. Add more.")
    if loose := train.get(_NO_CLASS, []) + val.get(_NO_CLASS, []):
        notes.append(
            f"Images left out for lying in no class: {len(loose):,} (first: {loose[0].name})."
        )
    description = f"{root} (class folders)"
    return ImageDataset(
        description, classes, _to_split(train, classes), _to_split(val, classes), notes
    )


def _by_role(files: list[Path]) -> tuple[dict[str, list[Path]], list[str]]:
    """By the split folders at the top of the dataset, below any folders that only wrap it."""
    top = Path(os.path.commonpath([file.parent for file in files]))
    by_role = defaultdict(list)
    for file in files:
        parts = file.relative_to(top).parts
        by_role[role_of(parts[0]) or "" if len(parts) > 1 else ""].append(file)
    # Beside cats and dogs, a folder that holds images and is called train is a class.
    if "train" not in by_role or (
        "" in by_role
        and not by_role.keys() & {"val", "test"}
        and {file.parent.parent for file in by_role["train"]} == {top}
    ):
        return {"train": files}, []
    others = by_role.pop("", [])
    notes = (
        [f"Images left out for lying in no split: {len(others):,} (first: {others[0]})."]
        if others
        else []
    )
    return dict(by_role), notes


def _by_class(files: list[Path], classes: list[str] | None = None) -> ByClass:
    """A class is the first folder in which the files differ, or else one of the known ones."""
    top = Path(os.path.commonpath([file.parent for file in files]))
    while (
        classes and any(_name(part) in classes for part in top.parts[-2:]) and not role_of(top.name)
    ):
        top = top.parent
    by_class = defaultdict(list)
    for file in files:
        parts = file.relative_to(top).parts
        by_class[_name(parts[0]) if len(parts) > 1 else _NO_CLASS].append(file)
    return dict(by_class)


def _validation(by_role: dict[str, list[Path]], classes: list[str], notes: list[str]) -> ByClass:
    for role in ("val", "test"):
        val = _by_class(by_role[role], classes) if role in by_role else {}
        if unknown := sorted(val.keys() - {*classes, _NO_CLASS}):
            raise InputError(
                f"{val[unknown[0]][0].parent}: the training split has no class '{unknown[0]}'. "
                "Rename the folder to match, or remove it."
            )
        if val.keys() - {_NO_CLASS}:
            if role == "test":
                notes.append("The test folder validates, so best.pt is chosen on it.")
            return val
    return {}


def _name(folder: str) -> str:
    return unicodedata.normalize("NFC", folder)


def _to_split(by_class: ByClass, classes: list[str]) -> ImageSplit:
    files, sizes, labels, problems = [], [], [], []
    for label, name in enumerate(classes):
        for file in by_class.get(name, []):
            try:
                sizes.append(read_size(file))
            except InputError as problem:
                problems.append(str(problem))
            files.append(file)
            labels.append(label)
    if problems:
        raise InputError(f"These images are damaged:\n{bulleted(problems)}")
    return ImageSplit(ImageFiles(files), np.array(sizes, np.int64), np.array(labels, np.int64))
