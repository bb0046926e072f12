"""Reading a detection dataset from `data.root`: finding its files, its splits and its problems."""

import os
import re
from contextlib import suppress

from halfstep.data.dataset import DetectionDataset
from halfstep.data.readers import descriptors
from halfstep.data.readers.checks import Checked, check_records, pack
from halfstep.data.readers.descriptors import Descriptor, find_descriptor, read_descriptor
from halfstep.data.readers.file_index import FileIndex, is_within, split_path
from halfstep.data.readers.formats import NoLabelsError, Source, read_labels
from halfstep.data.readers.hold_out import Candidate
from halfstep.data.readers.index_cache import read_cached
from halfstep.data.readers.ledger import Ledger
from halfstep.data.readers.pairing import settle_pairs
from halfstep.data.readers.records import ParsedLabels, Record
from halfstep.data.readers.split_lists import list_entries
from halfstep.data.readers.splits import assign_splits, backgrounds_among
from halfstep.errors import InputError

__all__ = ["NoLabelsError", "Source", "read_detection"]

_FOR_IMAGES = re.compile(r"image|img|jpe?g|photo|^(train|val|valid|test)\d*$", re.IGNORECASE)
_FOR_BACKGROUND = re.compile(r"(^|[/_ -])(backgrounds?|bg|negatives?|empty)($|[/_ -])", re.I)


def read_detection(source: Source, *, decode: bool = False) -> DetectionDataset:
    """Read a dataset, reporting all its problems at once. `decode` checks every pixel too."""
    decode, index = decode or source.skip_bad, FileIndex(source.version)
    return read_cached((source, decode), index, lambda: _read(source, index, decode))


def _read(source: Source, index: FileIndex, decode: bool) -> DetectionDataset:
    top = os.path.dirname(source.labels) if os.path.isfile(source.labels) else source.labels
    descriptor, notes = _find_files(source, top, index)
    parsed = read_labels(source, index, descriptor)
    parsed.notes += notes
    settle_pairs(parsed, source.version)
    named = {}
    if parsed.in_fractions:
        _add_backgrounds(parsed, index, top)
        if descriptor:
            named = descriptor.splits
            parsed.used.add(descriptor.file)
            parsed.notes += descriptor.notes
            parsed.guessed += descriptor.guessed
    splits = assign_splits(parsed, index, [top, source.images or top], named)
    checked = check_records(parsed, sorted(set().union(*splits.values())), source, decode=decode)
    parsed.raise_or_skip(source.labels, source.skip_bad)

    records = [parsed.records[place] for place in checked]
    backgrounds = [record.image for record in records if record.source == record.image]
    parsed.count("Images taken as background for having no label file", backgrounds)
    splits = {role: [at for at in places if at in checked] for role, places in splits.items()}
    splits = {role: places for role, places in splits.items() if places}
    is_held_out = bool(source.val_fraction) and "val" not in splits
    if is_held_out := is_held_out and len(splits.get("train", ())) > 1:
        splits = _with_validation(splits, checked, source, parsed)
    classes = parsed.classes or sorted(
        {box.name for each in checked.values() for box in each.boxes}
    )
    packed = {
        role: pack([checked[at] for at in places], classes) for role, places in splits.items()
    }

    parsed.used.update(file for record in records for file in (record.image, record.source))
    parsed.leave_out("Images left out for having no usable labels", index.images)
    litter = parsed.close(index.to_account_for, index.litter, classes)
    description = f"{source.labels} ({parsed.title}){litter}"
    return DetectionDataset(
        description,
        classes,
        packed,
        parsed.notes,
        parsed.left_out,
        coco_ids=parsed.coco_ids,
        is_held_out=is_held_out,
    )


def _find_files(source: Source, top: str, index: FileIndex) -> tuple[Descriptor | None, list[str]]:
    """Fill the index. Return the file that describes the dataset, if there is one, and notes."""
    is_file, descriptor = top != source.labels, None
    if source.names:
        index.watch(source.names)
    if source.images:
        index.add(source.images, others=False)
    if is_file and split_path(source.labels)[2] in descriptors.SUFFIXES:
        index.watch(source.labels)
        if (descriptor := read_descriptor(source.labels, index, source.encoding)) is None:
            raise InputError(
                f"{source.labels}: has neither 'names' nor 'train', so describes no dataset."
            )
    if not (descriptor and descriptor.splits):
        index.add(top, images=not source.images, is_named=not is_file or bool(descriptor))
    if not is_file and source.format in ("auto", "yolo"):
        descriptor = find_descriptor(index, source.encoding)
    if descriptor:
        _add_what_it_names(descriptor, index, Ledger(source.encoding))
    if index.images:
        return descriptor, []
    _look_beside(top, index)
    beside = f"The images are read from beside {top}. Set data.images to change it."
    return descriptor, [beside] if index.images else []


def _add_what_it_names(descriptor: Descriptor, index: FileIndex, ledger: Ledger) -> None:
    """Index a descriptor's image folders, wherever they are, and their `labels` folders."""
    folders, indexed = set(), list(index.stamps)
    for named in (each for sources in descriptor.splits.values() for each in sources):
        if os.path.isdir(named):
            folders.add(named)
            continue
        index.watch(named)
        entries = [entry.replace("\\", "/") for _, entry in list_entries(named, ledger)]
        written, home = {os.path.dirname(entry) for entry in entries}, os.path.dirname(named)
        if not (entries and index.images_named(os.path.basename(entries[0]))):
            located = (
                descriptors.locate(each or ".", "", named, index.version) for each in written
            )
            folders |= {folder or home for folder in located}
        elif index.version > 1:  # Later lines may name the images of another dataset.
            folders |= {os.path.normpath(os.path.join(home, each)) for each in written if each}
    for folder in sorted(folders):
        before, found, after = f"{folder}{os.sep}".rpartition(f"{os.sep}images{os.sep}")
        for each in (folder, os.path.join(before, "labels", after).rstrip(os.sep) if found else ""):
            if os.path.isdir(each) and not any(is_within(each, known) for known in indexed):
                index.add(each)


def _look_beside(top: str, index: FileIndex) -> None:
    """Look for images in sibling folders, in case `top` is only the labels' folder."""
    with suppress(OSError), os.scandir(os.path.dirname(top)) as siblings:
        for folder in sorted(
            each.path for each in siblings if each.is_dir() and _FOR_IMAGES.search(each.name)
        ):
            index.add(folder, others=False, is_named=False)


def _add_backgrounds(parsed: ParsedLabels, index: FileIndex, top: str) -> None:
    """In YOLO's format, an image without a label file is background.

    That holds among labelled images, and in a folder that is named for it.
    """
    labelled = {record.image for record in parsed.records} | parsed.spoiled
    folders = {split_path(image)[0] for image in labelled}
    unlabelled = [image for image in index.images if image not in labelled]
    if index.version > 1:
        others = {split_path(image)[0] for image in unlabelled}
        folders |= {each for each in others if _FOR_BACKGROUND.search(each.removeprefix(top))}
        unlabelled = backgrounds_among(unlabelled, parsed)
    parsed.records += [Record(at, at, []) for at in unlabelled if split_path(at)[0] in folders]


def _with_validation(
    splits: dict[str, list[int]], checked: dict[int, Checked], source: Source, ledger: Ledger
) -> dict[str, list[int]]:
    train = splits.pop("train")
    # Backgrounds get a share of their own, so that validation never consists of them alone.
    images = [
        Candidate(image, probe.checksum, "" if boxes or source.version == 1 else "background")
        for image, probe, boxes in (checked[at] for at in train)
    ]
    held = {train[at] for at in source.hold_out(images, ledger.notes)}
    ledger.notes.append(
        f"The dataset has no validation split, so {len(held):,} training images are held out "
        f"(data.val_fraction={source.val_fraction:g}); every run holds out the same ones."
    )
    kept, val = [at for at in train if at not in held], [at for at in train if at in held]
    return {"train": kept, "val": val, **splits}
