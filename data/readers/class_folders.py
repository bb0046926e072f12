"""Reading images from one folder per class, or from a folder without classes."""

import os
from collections import defaultdict

import numpy as np

from halfstep.class_names import clean_name
from halfstep.data.dataset import ImageDataset, ImageFiles, ImageSplit
from halfstep.data.image_files import Probe, probe
from halfstep.data.readers.file_index import image_files
from halfstep.data.readers.records import ParsedLabels
from halfstep.data.readers.splits import hold_out, role_of
from halfstep.errors import InputError

_NO_CLASS = ""
_MAX_WATCHED = 1_000  # unlabelled images whose features are watched for a collapse

ByClass = dict[str, list[str]]


class NoImagesError(InputError):
    """The folder holds no image files."""


def read_class_folders(
    root: str, val_fraction: float | None, *, skip_bad: bool = False, decode: bool = False
) -> ImageDataset:
    """Without `val_fraction`, no validation split is held out from a dataset that lacks one."""
    parsed, probes = ParsedLabels("", ""), {}
    for file in image_files(root):
        with parsed.collecting_problems():
            probes[file] = probe(file, decode=decode or skip_bad)
    parsed.raise_or_skip(root, skip_bad)
    if not probes:
        raise NoImagesError(f"{root}: holds no images. Name a folder with a subfolder per class.")
    by_role = _by_role(list(probes), parsed)
    train = _by_class(by_role["train"])
    classes = sorted(train.keys() - {_NO_CLASS})
    if len(classes) < 2:
        files = by_role["train"]
        watched = files[:: max(1, len(files) // _MAX_WATCHED)]
        both = {"train": {_NO_CLASS: files}, "val": {_NO_CLASS: watched}}
        unlabelled = {role: _pack(each, [_NO_CLASS], probes) for role, each in both.items()}
        return ImageDataset(f"{root} (unlabelled)", [], unlabelled, parsed.notes)

    splits = {"train": train}
    for role in ("val", "test"):
        if by_class := _known_classes(by_role.get(role, []), classes):
            splits[role] = by_class
    unclassed = [f for each in splits.values() for f in each.get(_NO_CLASS, [])]
    parsed.count("Images left out because they are in no class folder", unclassed)
    if val_fraction and "val" not in splits:
        if "test" in splits:
            splits["val"] = splits.pop("test")
            parsed.notes.append(
                "The test folder is used for validation, so best.pt is chosen on it."
            )
        else:
            held = {name: hold_out(train[name], val_fraction) for name in classes}
            if not any(held.values()):
                raise InputError(f"{root}: has one image per class, which leaves none to validate.")
            splits["train"] = {name: sorted(set(train[name]) - held[name]) for name in classes}
            splits["val"] = {name: sorted(held[name]) for name in classes}
            parsed.notes.append(
                f"The dataset has no validation split, so {val_fraction:.0%} of each class is held "
                "out (data.val_fraction); every run holds out the same images."
            )
    packed = {role: _pack(by_class, classes, probes) for role, by_class in splits.items()}
    return ImageDataset(f"{root} (class folders)", classes, packed, parsed.notes)


def _common_folder(files: list[str]) -> str:
    return os.path.commonpath(list(set(map(os.path.dirname, files))))


def _below(files: list[str], top: str) -> ByClass:
    """Group files by the name of their first folder below `top`."""
    by_folder = defaultdict(list)
    for file in files:
        first, is_deeper, _ = file[len(top) + 1 :].partition(os.sep)
        by_folder[clean_name(first) if is_deeper else _NO_CLASS].append(file)
    return dict(by_folder)


def _by_role(files: list[str], parsed: ParsedLabels) -> dict[str, list[str]]:
    """Group files by the split folders at the top, looking through folders that only wrap it."""
    by_role: dict[str, list[str]] = defaultdict(list)
    for folder, members in _below(files, _common_folder(files)).items():
        by_role[role_of(folder) or ""] += members
    if "train" not in by_role:
        return {"train": files}
    # Beside cats and dogs, a folder called train that holds only images is a class.
    if by_role.keys() == {"train", ""} and _by_class(by_role["train"]).keys() == {_NO_CLASS}:
        return {"train": files}
    parsed.count("Images left out because they are in no split folder", by_role.pop("", []))
    return dict(by_role)


def _by_class(files: list[str]) -> ByClass:
    return _below(files, _common_folder(files))


def _known_classes(files: list[str], classes: list[str]) -> ByClass:
    """Group a split's images by class; there may be only one. Empty if there are no classes."""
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
