"""Deciding which images train, which validate and which test."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import TypeVar

import numpy as np

from halfstep.data.readers.file_index import (
    FileIndex,
    is_within,
    name_key,
    nearest,
    split_path,
    written_parts,
)
from halfstep.data.readers.records import ParsedLabels
from halfstep.text_files import read_text

T = TypeVar("T")

_ROLES = {"trainval": "trainval", "trainvalno": "train", "minival": "val"}
_ROLES |= dict.fromkeys(("train", "training"), "train")
_ROLES |= dict.fromkeys(("val", "valid", "validation", "validate"), "val")
_ROLES |= dict.fromkeys(("test", "testing"), "test")

Groups = dict[str, set[int]]  # split → indices of its records


def role_of(name: str) -> str | None:
    return _ROLES.get(name.lower().rstrip("0123456789_- "))  # train2017 is train


def role_in_name(path: str) -> str | None:
    """Find the split in the words of a name such as instances_val2017.json or obj_train_data."""
    stem = split_path(path)[1] if "." in os.path.basename(path) else os.path.basename(path)
    roles = {role for word in re.findall("[a-z]+", stem.lower()) if (role := role_of(word))}
    return "trainval" if roles == {"train", "val"} else roles.pop() if len(roles) == 1 else None


def hold_out(items: Sequence[T], fraction: float) -> set[T]:
    """Choose the validation items: the same ones in every run, and never all of them."""
    count = min(max(1, round(fraction * len(items))), len(items) - 1)
    return {items[index] for index in np.random.default_rng(0).permutation(len(items))[:count]}


def list_entries(file: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(read_text(file).splitlines(), start=1):
        if (entry := line.strip().strip("\"'")) and not entry.startswith("#"):
            yield number, entry


def assign_splits(
    parsed: ParsedLabels, index: FileIndex, tops: Sequence[str], named: Mapping[str, list[str]]
) -> dict[str, list[int]]:
    """Split by the folders and lists that a descriptor `named`, or else by the names of files.

    A dataset with one split, whatever its name, has only `train`.
    """
    groups = _from_sources(parsed, index, named or _find_lists(index, parsed))
    if not groups.keys() & {"train", "trainval"} or (not named and not groups):
        groups = {**_from_names(parsed, tops), **groups}
    elsewhere = set(range(len(parsed.records))).difference(*groups.values())
    if (
        named
        and "val" not in groups
        and (by_folder := _from_names(parsed, tops).get("val", set()) & elsewhere)
    ):
        groups["val"], elsewhere = by_folder, elsewhere - by_folder
    val = groups.get("val", set())
    if train := groups.get("train") or groups.get("trainval", set()) - val:
        files = [parsed.records[place].image for place in sorted(elsewhere)]
        parsed.count("Labelled images left out for belonging to no split", files)
    else:
        train = elsewhere
    splits = {"train": train, "val": val, "test": groups.get("test", set())}
    splits = {role: places for role, places in splits.items() if places}
    if "train" not in splits and splits:
        first = splits.pop(next(iter(splits)))
        splits = {"train": first, **splits}
    if splits.get("val") == train:  # Darknet's examples name one list twice.
        del splits["val"]
    elif shared := len(train & val):
        parsed.notes.append(
            f"{shared:,} validation images are also trained on, which inflates scores."
        )
    return {
        role: sorted(
            places, key=lambda at: (name_key(parsed.records[at].image), parsed.records[at].image)
        )
        for role, places in splits.items()
    }


def _find_lists(index: FileIndex, parsed: ParsedLabels) -> dict[str, list[str]]:
    labels = {record.source for record in parsed.records}
    lists = [
        file
        for file in index.files(".txt", ".list")
        if file not in labels and role_of(re.sub(r"^(\d+|autosplit)_", "", split_path(file)[1]))
    ]
    # VOC also lists its segmentation and layout tasks under the same names.
    lists = [
        file for file in lists if os.path.basename(os.path.dirname(file)).lower() == "main"
    ] or lists
    by_role = defaultdict(list)
    for file in [] if parsed.roles else lists:
        by_role[role_in_name(file) or ""].append(file)
    return by_role


def _from_sources(
    parsed: ParsedLabels, index: FileIndex, sources: Mapping[str, list[str]]
) -> Groups:
    places = defaultdict(list)
    by_label_stem = defaultdict(list)
    for place, record in enumerate(parsed.records if sources else ()):
        places[record.image].append(place)
        by_label_stem[name_key(split_path(record.source)[1])].append(record.image)
    groups: Groups = defaultdict(set)
    unlabelled = []
    for role, source in [(name, each) for name, named in sources.items() for each in named]:
        if os.path.isdir(source):
            groups[role] |= {
                place
                for place, record in enumerate(parsed.records)
                if is_within(record.image, source) or is_within(record.source, source)
            }
            continue
        for number, entry in list_entries(source):
            # A line is a bare name or a path, perhaps followed by more columns.
            for written in (entry, re.split(r"[\s,;]", entry)[0]):
                name = next(reversed(written_parts(written)), "")
                stem = name_key(re.sub(r"\.(xml|txt)$", "", name))
                if images := by_label_stem.get(stem) or index.images_named(name):
                    with parsed.collecting_problems():
                        image = nearest(
                            [each for each in images if each in places] or images, source, written
                        )
                        groups[role].update(places.get(image, ()))
                        if image not in places and role != "test":
                            unlabelled.append(image)
                    break
            else:
                if role != "test":  # Test images are often withheld, and training reads none.
                    parsed.problems.append(
                        f"{source}, line {number}: no image is named '{entry[:200]}'. Add it, or "
                        "remove the line."
                    )
    parsed.count("Listed images left out for having no usable labels", [*dict.fromkeys(unlabelled)])
    return {role: members for role, members in groups.items() if members}


def _from_names(parsed: ParsedLabels, tops: Sequence[str]) -> Groups:
    @cache
    def folder_role(folder: str) -> str | None:
        top = next((top for top in tops if is_within(folder, top)), os.path.dirname(folder))
        roles = [role for part in folder[len(top) :].split(os.sep) if (role := role_in_name(part))]
        return roles[-1] if roles else None

    groups: Groups = defaultdict(set)
    for place, record in enumerate(parsed.records):
        folders = map(os.path.dirname, (record.source, record.image))
        if role := parsed.roles.get(record.source) or next(
            filter(None, map(folder_role, folders)), None
        ):
            groups[role].add(place)
    return dict(groups)
