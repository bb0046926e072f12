"""Reading a detection dataset from `data.root`: finding its format, its splits and its problems."""

import gc
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from halfstep.data.dataset import DetectionDataset
from halfstep.data.readers import descriptors
from halfstep.data.readers.checks import check_records, pack
from halfstep.data.readers.coco import coco_files, read_coco
from halfstep.data.readers.descriptors import Descriptor, read_descriptor
from halfstep.data.readers.file_index import FileIndex, is_within, split_path
from halfstep.data.readers.index_cache import load_cached, save_cached
from halfstep.data.readers.records import ParsedLabels
from halfstep.data.readers.splits import assign_splits, hold_out, list_entries
from halfstep.data.readers.voc import read_voc
from halfstep.data.readers.yolo import label_files, read_yolo
from halfstep.errors import InputError

Format = Literal["auto", "voc", "coco", "yolo"]
_FOR_IMAGES = re.compile(r"image|img|jpe?g|photo|^(train|val|valid|test)\d*$", re.IGNORECASE)


class NoLabelsError(InputError):
    """The folder holds no detection labels at all."""


@dataclass(frozen=True)
class Source:
    """The `data` keys that say what to read. Paths are absolute, and exist."""

    labels: str  # a folder, or one descriptor or COCO file
    images: str | None = None
    format: Format = "auto"
    names: str | None = None
    val_fraction: float | None = 0.2  # None leaves a dataset without a validation split as it is
    skip_bad: bool = False


def read_detection(source: Source, *, decode: bool = False) -> DetectionDataset:
    """Read a dataset, reporting all its problems at once. `decode` checks every pixel too."""
    decode = decode or source.skip_bad
    if cached := load_cached((source, decode)):
        return cached
    index, was_collecting = FileIndex(), gc.isenabled()
    gc.disable()  # The collector would keep scanning millions of small, live tuples.
    try:
        dataset = _read(source, index, decode)
    finally:
        if was_collecting:
            gc.enable()
    save_cached((source, decode), dataset, index.stamps)
    return dataset


def _read(source: Source, index: FileIndex, decode: bool) -> DetectionDataset:
    is_file = os.path.isfile(source.labels)
    top = os.path.dirname(source.labels) if is_file else source.labels
    notes: list[str] = []
    if source.names:
        index.watch(source.names)
    if source.images:
        index.add(source.images, others=False)
    descriptor = None
    if split_path(source.labels)[2] in descriptors.SUFFIXES and is_file:
        index.watch(source.labels)
        if (descriptor := read_descriptor(source.labels, index)) is None:
            raise InputError(
                f"{source.labels}: has neither 'names' nor 'train', so describes no dataset."
            )
    if not (descriptor and descriptor.splits):
        index.add(top, images=not source.images)
    if not is_file and source.format in ("auto", "yolo"):
        descriptor = _find_descriptor(index, notes)
    if descriptor:
        _add_what_it_names(descriptor, index)
    if not index.images:
        _look_beside(top, index, notes)

    parsed = _read_labels(source, index, descriptor, notes)
    parsed.drop_conflicts()
    named = descriptor.splits if descriptor and parsed.in_fractions else {}
    if descriptor and named and descriptor.missing:
        notes.append(
            f"{descriptor.file} names what does not exist: {'; '.join(descriptor.missing)}."
        )
    splits = assign_splits(parsed, index, [top, source.images or top], named)
    checked = check_records(parsed, sorted(set().union(*splits.values())), decode=decode)
    _count_unlabelled(parsed, index)
    parsed.raise_or_skip(source.labels, source.skip_bad)

    splits = {
        role: kept
        for role, places in splits.items()
        if (kept := [p for p in places if p in checked])
    }
    if source.val_fraction and "val" not in splits and len(splits.get("train", ())) > 1:
        held = hold_out(splits["train"], source.val_fraction)
        train = splits.pop("train")
        splits = {
            "train": [p for p in train if p not in held],
            "val": [p for p in train if p in held],
            **splits,
        }
        notes.append(
            f"The dataset has no validation split, so {len(held):,} training images are held out "
            f"(data.val_fraction={source.val_fraction:g}); every run holds out the same ones."
        )
    classes = parsed.classes or sorted(
        {box.name for item in checked.values() for box in item.boxes}
    )
    packed = {
        role: pack([checked[place] for place in places], classes) for role, places in splits.items()
    }
    return DetectionDataset(
        f"{source.labels} ({parsed.title})", classes, packed, notes + parsed.notes
    )


def _find_descriptor(index: FileIndex, notes: list[str]) -> Descriptor | None:
    """Prefer the shallowest file, then YAML over `.data`, then the one with most splits."""
    files = index.files(*descriptors.SUFFIXES)
    found = [each for file in files if (each := read_descriptor(file, index))]
    found.sort(
        key=lambda each: (each.file.count(os.sep), each.file.endswith(".data"), -len(each.splits))
    )
    if rivals := [
        each for each in found[1:] if (each.names, each.splits) != (found[0].names, found[0].splits)
    ]:
        notes.append(f"{found[0].file} is read, not {rivals[0].file}. Choose with data.root=FILE.")
    return found[0] if found else None


def _add_what_it_names(descriptor: Descriptor, index: FileIndex) -> None:
    """Index a descriptor's image folders, wherever they are, and their `labels` folders."""
    folders, indexed = set(), list(index.stamps)
    for named in (each for sources in descriptor.splits.values() for each in sources):
        if os.path.isdir(named):
            folders.add(named)
            continue
        index.watch(named)
        entries = [entry.replace("\\", "/") for _, entry in list_entries(named)]
        if entries and index.images_named(os.path.basename(entries[0])):
            continue
        written = {os.path.dirname(entry) for entry in entries}
        located = {descriptors.locate(folder or ".", "", named) for folder in written}
        folders |= {folder or os.path.dirname(named) for folder in located}
    for folder in sorted(folders):
        before, found, after = f"{folder}{os.sep}".rpartition(f"{os.sep}images{os.sep}")
        for each in (folder, os.path.join(before, "labels", after).rstrip(os.sep) if found else ""):
            if os.path.isdir(each) and not any(is_within(each, known) for known in indexed):
                index.add(each)


def _look_beside(top: str, index: FileIndex, notes: list[str]) -> None:
    """Look for images in sibling folders, in case `top` is only the labels' folder."""
    with suppress(OSError), os.scandir(os.path.dirname(top)) as siblings:
        for folder in sorted(
            each.path for each in siblings if each.is_dir() and _FOR_IMAGES.search(each.name)
        ):
            index.add(folder, others=False)
    if index.images:
        notes.append(f"The images are read from beside {top}. Set data.images to change it.")


def _read_labels(
    source: Source, index: FileIndex, descriptor: Descriptor | None, notes: list[str]
) -> ParsedLabels:
    is_file = os.path.isfile(source.labels)
    jsons = [source.labels] if is_file else coco_files(index)
    readers = {
        "voc": lambda: read_voc(index),
        "coco": lambda: read_coco(index, jsons),
        "yolo": lambda: read_yolo(index, descriptor, source.names),
    }
    # Rank the formats by how many images each seems to cover. On a tie the richer format wins.
    paired_xml = sum(bool(index.images_named(split_path(file)[1])) for file in index.files(".xml"))
    coverage = {
        "voc": paired_xml or min(0.5, len(index.files(".xml"))),
        "coco": len(index.images) - 0.5 if jsons and index.images else len(jsons),
        "yolo": len(label_files(index)),
    }
    if coverage["voc"] >= coverage["yolo"] > 0 or coverage["voc"] >= 1:
        coverage["coco"] = min(coverage["coco"], coverage["voc"])
    if source.format != "auto":
        present = [str(source.format)]
    elif is_file:
        present = ["yolo" if descriptor else "coco"]
    else:
        present = sorted(
            (name for name in coverage if coverage[name]), key=lambda name: -coverage[name]
        )
    for place, name in enumerate(present):
        parsed = readers[name]()
        if parsed.records or parsed.problems:
            if others := [other for other in present[place + 1 :] if coverage[other] >= 1]:
                notes.append(
                    f"The labels are read as {name}, and could also be {' or '.join(others)}. "
                    "data.format chooses another."
                )
            return parsed
    what = "detection" if source.format == "auto" else source.format
    raise NoLabelsError(
        f"{source.labels}: holds no {what} labels for its {len(index.images):,} images. Name the "
        "folder with both the images and their Pascal VOC XML, YOLO text or COCO JSON; or name the "
        "two apart, with data.images and data.annotations."
    )


def _count_unlabelled(parsed: ParsedLabels, index: FileIndex) -> None:
    """Count unlabelled images, except those in separate folders, such as segmentation masks."""
    labelled = {record.image for record in parsed.records}
    folders = set(map(os.path.dirname, labelled))
    left_out = [
        image
        for image in index.images
        if image not in labelled
        and (
            os.path.dirname(image) in folders
            or _FOR_IMAGES.search(os.path.basename(os.path.dirname(image)))
        )
    ]
    parsed.count("Images left out for having no usable labels", left_out)
