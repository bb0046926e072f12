"""Reading images from one folder per class, or from a folder without classes."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from halfstep.class_names import clean_name
from halfstep.data.class_choice import ClassChoice
from halfstep.data.dataset import ImageDataset, ImageFiles, ImageSplit
from halfstep.data.image_files import Probe
from halfstep.data.readers.class_layouts import NO_CLASS, ByClass, Layout, class_names, find_layout
from halfstep.data.readers.file_index import FileIndex
from halfstep.data.readers.hold_out import Candidate
from halfstep.data.readers.index_cache import read_cached
from halfstep.data.readers.ledger import Ledger
from halfstep.data.readers.options import Options
from halfstep.errors import InputError

_MAX_WATCHED = 1_000  # unlabelled images whose features are watched for a collapse


class NoImagesError(InputError):
    """The folder holds no image files."""

    notes: Sequence[str] = ()  # about the files that it does hold


def read_class_folders(
    root: str,
    val_fraction: float | None,
    *,
    choice: ClassChoice | None = None,
    decode: bool = False,
    **other_options: Any,
) -> ImageDataset:
    """Without `val_fraction`, no validation split is held out from a dataset that lacks one."""
    options = Options(val_fraction=val_fraction, **other_options)
    decode, index = decode or options.skip_bad, FileIndex(options.version)
    dataset = read_cached(
        (root, options, decode), index, lambda: _read(root, options, index, decode)
    )
    dataset = choice.apply(dataset) if choice else dataset
    trained = np.bincount(dataset.train.labels, minlength=len(dataset.classes)) > 0
    for split in dataset.splits.values():
        if len(strays := np.flatnonzero(~trained[split.labels])):
            folder = os.path.dirname(str(split.images.path(strays[0])))
            raise InputError(
                f"{folder}: the training split has no class "
                f"'{dataset.classes[split.labels[strays[0]]]}'. Rename the folder to match, or "
                "remove it; or use data.rename or data.classes."
            )
    return dataset


def _read(root: str, options: Options, index: FileIndex, decode: bool) -> ImageDataset:
    index.add(root)
    ledger = Ledger(options.encoding)
    layout, probes = _usable_layout(root, options, index, ledger, decode)
    for remark in sorted({found.remark for found in probes.values()} - {""}):
        ledger.count(remark, [file for file, found in probes.items() if found.remark == remark])
    folders = sorted(class_names(layout["train"]))
    if is_labelled := len(folders) > 1:
        # The caller refuses classes that only validate, once it has renamed them.
        folders += sorted(set().union(*map(class_names, layout.values())) - {*folders})
    else:
        wanted = set(_files(layout["train"]))
        files = [file for file in index.images if file in wanted]
        watched = files[:: max(1, len(files) // _MAX_WATCHED)]
        layout, folders = {"train": {NO_CLASS: files}, "val": {NO_CLASS: watched}}, []
    classes = [_decoded(name, root, ledger) if options.version > 1 else name for name in folders]

    ledger.used.update(file for each in layout.values() for file in _files(each))
    ledger.leave_out("Images left out because they are in no split", index.images)
    litter = ledger.close(index.to_account_for, index.litter, classes)
    is_held_out = bool(options.val_fraction) and layout.keys() == {"train"}
    if is_held_out:
        layout = _with_validation(layout["train"], probes, options, root, ledger)
    elif options.val_fraction and "val" not in layout:
        ledger.notes.append("The test split is used for validation, so best.pt is chosen on it.")
        layout = {"train": layout["train"], "val": layout["test"]}
    splits = {role: _pack(each, folders or [NO_CLASS], probes) for role, each in layout.items()}
    description = f"{root} ({'class folders' if is_labelled else 'unlabelled'}){litter}"
    return ImageDataset(
        description, classes, splits, ledger.notes, ledger.left_out, is_held_out=is_held_out
    )


def _usable_layout(
    root: str, options: Options, index: FileIndex, ledger: Ledger, decode: bool
) -> tuple[Layout, dict[str, Probe]]:
    """Only the images that will be used are checked, so that no other one can be a problem."""
    probes = {}

    def check(files: list[str]) -> None:
        for file in files:
            with ledger.collecting_problems():
                probes[file] = options.probe(file, decode)
        ledger.raise_or_skip(root, options.skip_bad)
        ledger.leave_out("Damaged images left out", [file for file in files if file not in probes])

    files = index.images
    if options.version == 1:
        check(files)
        files = list(probes)
    layout = find_layout(files, index, ledger) if files else {"train": {}}
    if len(class_names(layout["train"])) > 1:
        for by_class in layout.values():
            unclassed = by_class.pop(NO_CLASS, [])
            ledger.leave_out("Images left out because they are in no class folder", unclassed)
    else:
        held = [file for role in layout.keys() - {"train"} for file in _files(layout.pop(role))]
        ledger.leave_out("Unlabelled images left out because they are not for training", held)
    if options.version > 1:
        wanted = {file for by_class in layout.values() for file in _files(by_class)}
        check([file for file in files if file in wanted])
    usable: Layout = {}
    for role, by_class in layout.items():
        for name, members in by_class.items():
            if kept := [file for file in members if file in probes]:
                usable.setdefault(role, {})[name] = kept
    if "train" not in usable:
        ledger.close(index.to_account_for, [], [])
        problem = f"{root}: holds no images. Name a folder with a subfolder per class."
        error = NoImagesError("\n".join([problem, *ledger.notes]))
        error.notes = ledger.notes
        raise error
    return usable, probes


def _with_validation(
    train: ByClass, probes: dict[str, Probe], options: Options, root: str, ledger: Ledger
) -> Layout:
    images = [
        Candidate(file, probes[file].checksum, name) for name in train for file in train[name]
    ]
    if not (held := {images[at].path for at in options.hold_out(images, ledger.notes)}):
        raise InputError(f"{root}: has one image per class, which leaves none to validate.")
    ledger.notes.append(
        f"The dataset has no validation split, so {options.val_fraction:.0%} of each class is held "
        "out (data.val_fraction); every run holds out the same images."
    )
    return {
        "train": {name: sorted(set(files) - held) for name, files in train.items()},
        "val": {name: sorted(set(files) & held) for name, files in train.items()},
    }


def _decoded(name: str, root: str, ledger: Ledger) -> str:
    """An archive from Windows unpacks to folder names in its own encoding."""
    if name.isprintable():  # Bytes that are not UTF-8 come as surrogates, which are not.
        return name
    ledger.used.add(folder := os.path.join(root, name))
    return clean_name(ledger.decode(os.fsencode(name), folder))


def _files(by_class: ByClass) -> list[str]:
    return [file for files in by_class.values() for file in files]


def _pack(by_class: ByClass, classes: list[str], probes: dict[str, Probe]) -> ImageSplit:
    files = [file for name in classes for file in by_class.get(name, [])]
    labels = np.repeat(np.arange(len(classes)), [len(by_class.get(name, [])) for name in classes])
    images = ImageFiles.probed(files, [probes[file] for file in files])
    return ImageSplit(images, np.array([probes[file].size for file in files], np.int64), labels)
