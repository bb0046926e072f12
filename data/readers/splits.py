"""Deciding which labelled images train, which validate and which test."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import islice

from halfstep.data.readers.file_index import (
    FileIndex,
    is_within,
    name_key,
    nearest,
    split_path,
    written_parts,
)
from halfstep.data.readers.records import ParsedLabels, Record
from halfstep.data.readers.split_lists import find_lists, is_plain_list, list_entries, readings
from halfstep.data.readers.split_names import role_in_name

NO_TRAINING_SPLIT = "The dataset has no training split, so its validation split is taken as one."

Groups = dict[str, set[int]]  # split → indices of its records
Sources = Mapping[str, list[str]]  # split → the folders and lists that hold it


def assign_splits(
    parsed: ParsedLabels, index: FileIndex, tops: Sequence[str], named: Sources
) -> dict[str, list[int]]:
    """Split by the folders and lists that a descriptor `named`, or else by the names of files.

    A dataset with one split, whatever its name, has only `train`.
    """
    labels = {record.source for record in parsed.records}
    lists = {} if named or parsed.roles else find_lists(index, labels, parsed)
    groups = _from_sources(parsed, index, named or lists, is_named=bool(named))
    by_name = _from_names(parsed, tops, index.version)
    if not groups.keys() & {"train", "trainval"}:
        listed = set().union(*groups.values()) if index.version > 1 else set()
        groups = {role: places - listed for role, places in by_name.items()} | groups
    elsewhere = set(range(len(parsed.records))).difference(*groups.values())
    if (named or index.version > 1) and "val" not in groups:
        groups["val"] = by_name.get("val", set()) & elsewhere
    val, test = groups.get("val", set()), groups.get("test", set())
    elsewhere -= val
    if train := groups.get("train") or groups.get("trainval", set()) - val:
        outside = [parsed.records[place] for place in elsewhere]
        parsed.leave_out(
            "Labelled images left out for belonging to no split", [each.image for each in outside]
        )
        parsed.used.update(each.source for each in outside if each.source != each.image)
    else:
        train = elsewhere
    splits = {"train": train, "val": val, "test": test}
    splits = {role: places for role, places in splits.items() if places}
    if "train" not in splits and splits:
        if len(splits) > 1:
            parsed.notes.append(NO_TRAINING_SPLIT)
        first = splits.pop(next(iter(splits)))
        splits = {"train": first, **splits}
    if splits.get("val") == train:  # Darknet's examples name one list twice.
        del splits["val"]
    for role, word in (("val", "validation"), ("test", "test")):
        if shared := len(train & splits.get(role, set())):
            parsed.notes.append(
                f"{shared:,} {word} images are also trained on, which inflates scores."
            )
    return {
        role: sorted(
            places, key=lambda at: (name_key(parsed.records[at].image), parsed.records[at].image)
        )
        for role, places in splits.items()
    }


def _from_sources(
    parsed: ParsedLabels, index: FileIndex, sources: Sources, *, is_named: bool
) -> Groups:
    places = {record.image: place for place, record in enumerate(parsed.records) if sources}
    by_label_stem = defaultdict(list)
    for record in parsed.records if sources else ():
        by_label_stem[name_key(split_path(record.source)[1])].append(record.image)
    folders = [each for named in sources.values() for each in named if os.path.isdir(each)]
    groups: Groups = {}
    for role, named in sources.items():
        images: list[str] = []
        for source in named:
            if source in folders:
                # Another split's folder may lie inside this one.
                inner = [each for each in folders if each not in named and is_within(each, source)]
                inner = [each for each in inner if each != source and index.version > 1]
                images += _in_folder(source, inner, parsed, index)
            else:
                is_strict = is_named or is_plain_list(source)
                images += _in_list(source, role, is_strict, by_label_stem, places, parsed, index)
        unlabelled = [image for image in dict.fromkeys(images) if image not in places]
        if members := {places[image] for image in images if image in places}:
            groups[role] = members
        # A test split's labels are often withheld, and so may be all of a validation split's.
        if members and role != "test" and parsed.in_fractions and index.version > 1:
            for image in backgrounds_among(unlabelled, parsed):
                places[image] = len(parsed.records)
                members.add(len(parsed.records))
                parsed.records.append(Record(image, image, []))
    return groups


def backgrounds_among(unlabelled: Sequence[str], parsed: ParsedLabels) -> list[str]:
    """Leave out images whose labels are broken, and the masks and copies of labelled images."""
    if not unlabelled:
        return []
    labelled = defaultdict(list)
    for record in parsed.records:
        folder, stem, _ = split_path(record.image)
        labelled[stem].append(folder)

    def is_derived(image: str) -> bool:
        folder, stem, _ = split_path(image)
        is_for_masks = re.search("mask|seg|depth|label|annot", os.path.basename(folder).lower())
        return folder in labelled.get(stem, ()) or bool(is_for_masks and stem in labelled)

    return [image for image in unlabelled if image not in parsed.spoiled and not is_derived(image)]


def _in_folder(folder: str, inner: list[str], parsed: ParsedLabels, index: FileIndex) -> list[str]:
    """Return the images that lie in a folder, or whose labels do, but not in its `inner` ones."""

    @cache
    def is_inside(parent: str) -> bool:
        return is_within(parent, folder) and not any(is_within(parent, each) for each in inner)

    by_label = [
        record.image
        for record in parsed.records
        if is_inside(split_path(record.source)[0])
        and not any(is_within(record.image, each) for each in inner)
    ]
    return [*(image for image in index.images if is_inside(split_path(image)[0])), *by_label]


def _in_list(
    file: str,
    role: str,
    is_strict: bool,
    by_label_stem: Mapping[str, list[str]],
    labelled: Mapping[str, int],
    parsed: ParsedLabels,
    index: FileIndex,
) -> list[str]:
    """Return the images that a list names. With `is_strict`, a missing one is a problem."""
    found, stale = [], []
    for number, entry in list_entries(file, parsed):
        for written, name in islice(readings(entry), 2 if index.version == 1 else None):
            stem = name_key(re.sub(r"\.(xml|txt|json)$", "", name))
            if images := by_label_stem.get(stem) or index.images_named(name):
                images = [each for each in images if each in labelled] or images
                if index.version > 1 and len(namesakes := index.images_named(name)) > 1:
                    ending = os.sep.join(["", *written_parts(written)[-2:]])
                    exact = [each for each in namesakes if each.endswith(ending)]
                    images = exact if len(exact) == 1 else images
                with parsed.collecting_problems():
                    found.append(nearest(images, file, written))
                break
        else:
            if number > 1 or split_path(file)[2] != ".csv":  # A table has a heading.
                stale.append(f"{file}, line {number}: no image is named '{entry[:200]}'")
    parsed.used.add(file)
    if is_strict and role != "test":
        parsed.problems += [f"{line}. Add it, or remove the line." for line in stale]
    elif role != "test":  # Test images are often withheld, and training reads none.
        parsed.count("Listed images that are missing", stale)
    return found


def _from_names(parsed: ParsedLabels, tops: Sequence[str], version: int) -> Groups:
    @cache
    def folder_role(folder: str) -> str | None:
        top = next((top for top in tops if is_within(folder, top)), os.path.dirname(folder))
        parts = folder[len(top) :].split(os.sep)
        roles = [role for part in parts if (role := role_in_name(part, version))]
        return roles[-1] if roles else None

    groups: Groups = defaultdict(set)
    for place, record in enumerate(parsed.records):
        role = parsed.roles.get(record.source) or folder_role(split_path(record.source)[0])
        if role := role or folder_role(split_path(record.image)[0]):
            groups[role].add(place)
    return dict(groups)
