"""Reading images that lie in one folder a class, or in a folder with no classes."""

import os
from collections import defaultdict

import numpy as np

from halfstep.class_names import clean_name
from halfstep.data.dataset import ImageFiles
from halfstep.data.image_files import Probe, probe
from halfstep.data.image_sets import ImageDataset, ImageSplit
from halfstep.data.readers.file_index import image_files
from halfstep.data.readers.records import Reading
from halfstep.data.readers.splits import hold_out, role_of
from halfstep.errors import InputError

_NO_CLASS = ""
_MOST_WATCHED = 1_000  # unlabelled images whose features are watched for a collapse

ByClass = dict[str, list[str]]


def read_class_folders(
    root: str, val_fraction: float | None, *, skip_bad: bool = False, decode: bool = False
) -> ImageDataset:
    """With no `val_fraction`, a dataset without a validation split is left as it is."""
    reading, probes = Reading("", ""), {}
    for file in image_files(root):
        with reading.noting_problems():
            probes[file] = probe(file, decode=decode or skip_bad)
    reading.raise_or_skip(root, skip_bad)
    if not probes:
        raise InputError(f"{root}: holds no images. Name a folder with one subfolder a class.")
    by_role = _by_role(list(probes), reading)
    train = _by_class(by_role["train"])
    classes = sorted(train.keys() - {_NO_CLASS})
    if len(classes) < 2:
        files = by_role["train"]
        watched = files[:: max(1, len(files) // _MOST_WATCHED)]
        both = {"train": {_NO_CLASS: files}, "val": {_NO_CLASS: watched}}
        unlabelled = {role: _pack(each, [_NO_CLASS], probes) for role, each in both.items()}
        return ImageDataset(f"{root} (unlabelled)", [], unlabelled, reading.notes)

    splits = {"train": train}
    for role in ("val", "test"):
        if by_class := _known_classes(by_role.get(role, []), classes):
            splits[role] = by_class
    reading.count(
        "Images left out for lying in no class",
        [f for each in splits.values() for f in each.get(_NO_CLASS, [])],
    )
    if val_fraction and "val" not in splits:
        if "test" in splits:
            splits["val"] = splits.pop("test")
            reading.notes.append("The test folder validates, so best.pt is chosen on it.")
        else:
            held = {name: hold_out(train[name], val_fraction) for name in classes}
            if not any(held.values()):
                raise InputError(f"{root}: has one image a class, which leaves none to validate.")
            splits["train"] = {name: sorted(set(train[name]) - held[name]) for name in classes}
            splits["val"] = {name: sorted(held[name]) for name in classes}
            reading.notes.append(
                f"The dataset has no validation split, so {val_fraction:.0%} of each class is held "
                "out (data.val_fraction); every run holds out the same images."
            )
    packed = {role: _pack(by_class, classes, probes) for role, by_class in splits.items()}
    return ImageDataset(f"{root} (class folders)", classes, packed, reading.notes)


def _common_folder(files: list[str]) -> str:
    return os.path.commonpath(list(set(map(os.path.dirname, files))))


def _below(files: list[str], top: str) -> ByClass:
    """By the name of their first folder below `top`."""
    by_folder = defaultdict(list)
    for file in files:
        first, is_deeper, _ = file[len(top) + 1 :].partition(os.sep)
        by_folder[clean_name(first) if is_deeper else _NO_CLASS].append(file)
    return dict(by_folder)


def _by_role(files: list[str], reading: Reading) -> dict[str, list[str]]:
    """By the split folders at the top of the dataset, below any folders that only wrap it."""
    by_role: dict[str, list[str]] = defaultdict(list)
    for folder, members in _below(files, _common_folder(files)).items():
        by_role[role_of(folder) or ""] += members
    if "train" not in by_role:
        return {"train": files}
    # Beside cats and dogs, a folder called train that holds only images is a class.
    if by_role.keys() == {"train", ""} and _by_class(by_role["train"]).keys() == {_NO_CLASS}:
        return {"train": files}
    reading.count("Images left out for lying in no split", by_role.pop("", []))
    return dict(by_role)


def _by_class(files: list[str]) -> ByClass:
    return _below(files, _common_folder(files))


def _known_classes(files: list[str], classes: list[str]) -> ByClass:
    """A split's images, which may all be of one class. Empty if they lie in none."""
    if not files:
        return {}
    top = _common_folder(files)
    while (
        os.path.basename(top)
        and clean_name(os.path.basename(top)) not in classes
        and not role_of(os.path.basename(top))
    ):
        top = os.path.dirname(top)
    is_one_class = clean_name(os.path.basename(top)) in classes
    by_class = _below(files, os.path.dirname(top)) if is_one_class else _by_class(files)
    if unknown := sorted(by_class.keys() - {*classes, _NO_CLASS}):
        raise InputError(
            f"{os.path.dirname(by_class[unknown[0]][0])}: the training split has no class "
            f"'{unknown[0]}'. Rename the folder to match, or remove it."
        )
    return by_class if by_class.keys() - {_NO_CLASS} else {}


def _pack(by_class: ByClass, classes: list[str], probes: dict[str, Probe]) -> ImageSplit:
    files = [file for name in classes for file in by_class.get(name, [])]
    labels = np.repeat(np.arange(len(classes)), [len(by_class.get(name, [])) for name in classes])
    images = ImageFiles.of(files, [probes[file].checksum for file in files])
    return ImageSplit(images, np.array([probes[file].size for file in files], np.int64), labels)
