"""COCO JSON: one file per split."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from halfstep.class_names import clean_name
from halfstep.data.dataset import CROWD, DIFFICULT, NORMAL
from halfstep.data.readers.file_index import FileIndex, nearest, written_parts
from halfstep.data.readers.json_files import load_json
from halfstep.data.readers.records import (
    ROTATED,
    Box,
    ParsedLabels,
    Record,
    as_size,
    enclosing,
    finite_number,
)
from halfstep.data.readers.split_names import role_in_name
from halfstep.errors import InputError

_YES = (1, "1", "true")


def read_coco(index: FileIndex, files: Sequence[str], encoding: str | None) -> ParsedLabels:
    parsed = ParsedLabels(encoding, title="COCO JSON", place_word="annotation")
    roles = {file: role_in_name(file, index.version) for file in files}
    described: dict[str, str] = {}
    # Read a split's file before a file for all images, and a plain name before a variant.
    for file in sorted(files, key=lambda file: (not roles[file], len(file), file)):
        with parsed.collecting_problems():
            document = _load(file, parsed)
            if document is None:
                continue
            found = ParsedLabels(title="", place_word="")
            _read_document(document, file, index, found)
            repeated = [described[each.image] for each in found.records if each.image in described]
            if 2 * len(repeated) > len(found.records):
                why = f"Files that describe the same images as {repeated[0]}, which is the one read"
                parsed.leave_out(f"{why} (data.annotations=FILE chooses)", [file])
                continue
            described |= {each.image: file for each in found.records}
            parsed.records += found.records
            parsed.problems += found.problems
            parsed.orphans += found.orphans
            parsed.notes += found.notes
            parsed.coco_ids |= found.coco_ids
            parsed.classes = list(dict.fromkeys([*parsed.classes, *found.classes]))
            if role := roles[file]:
                parsed.roles[file] = role
    return parsed


def _load(file: str, parsed: ParsedLabels) -> dict[str, Any] | None:
    """Parse a COCO file. Return None for JSON of another kind."""
    document = load_json(file, parsed, _without_masks)
    if not isinstance(document, dict) or not {"images", "annotations"} <= document.keys():
        return None
    for key in ("images", "annotations", "categories"):
        entries = document.get(key)
        if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
            raise InputError(
                f"{file}: '{key}' must be a list of objects. Export it as COCO detection."
            )
    return document


def _without_masks(entry: dict[str, Any]) -> dict[str, Any]:
    """Drop masks while parsing, as they are most of a file. A polygon replaces a missing box."""
    polygons = entry.pop("segmentation", None)
    if polygons and not entry.get("bbox"):
        with suppress(TypeError, ValueError, KeyError):
            xs, ys = ([value for each in polygons for value in each[axis::2]] for axis in (0, 1))
            entry["bbox"] = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    return entry


def _read_document(
    document: dict[str, Any], file: str, index: FileIndex, found: ParsedLabels
) -> None:
    names = {
        _id(each.get("id")): clean_name("" if each.get("name") is None else str(each["name"]))
        for each in document["categories"]
    }
    if not all(names.values()) or len(names) < len(document["categories"]):
        raise InputError(f"{file}: each category needs a name and an id of its own.")
    boxes: dict[object, list[Box]] = {_id(each.get("id")): [] for each in document["images"]}
    if len(boxes) < len(document["images"]):
        raise InputError(f"{file}: two images share an id, so their boxes cannot be told apart.")
    spoiled, rotated = set(), []
    for number, annotation in enumerate(document.pop("annotations"), start=1):
        image, place = _id(annotation.get("image_id")), annotation.get("id", f"number {number}")
        try:
            if image not in boxes:
                raise InputError(f"its image_id {image} is not among the images. Remove it.")
            box = _to_box(annotation, names, place)
            if index.version > 1 and (degrees := _rotation(annotation)):
                box = Box(box.name, *enclosing(box[1:5], math.radians(degrees)), box.kind, place)
                rotated.append(f"{file}, annotation {place}")
            boxes[image].append(box)
        except InputError as problem:
            found.problems.append(f"{file}, annotation {place}: {problem}")
            spoiled.add(image)
    found.count(ROTATED, rotated)

    image_ids: dict[str, object] = {}
    category_ids = {names[_id(each.get("id"))]: each.get("id") for each in document["categories"]}
    found.coco_ids[file] = {"images": image_ids, "categories": category_ids}
    for entry in document["images"]:
        with found.collecting_problems():
            written = str(entry.get("file_name") or entry.get("coco_url") or "")
            candidates = index.images_named(next(reversed(written_parts(written)), ""))
            if not candidates:
                fix = "Add it, or set data.images to the images' folder."
                found.orphans.append((file, f"its image '{written}' is missing. {fix}"))
            elif (image := _id(entry.get("id"))) not in spoiled:
                size = as_size(entry.get("width"), entry.get("height"))
                path = nearest(candidates, file, written)
                found.records.append(Record(path, file, boxes[image], size))
                image_ids[path] = entry.get("id")

    # Roboflow lists the parent of all classes as a class, with no objects.
    parents = {
        str(each.get("supercategory"))
        for each in document["categories"]
        if each.get("supercategory") != each.get("name")
    }
    used = {box.name for each in boxes.values() for box in each}
    ids = sorted(names, key=lambda key: (finite_number(key) or 0, str(key)))
    found.classes = [
        names[key] for key in ids if names[key] in used or names[key] not in parents or key != 0
    ]


def _to_box(annotation: dict[str, Any], names: dict[object, str], place: object) -> Box:
    category, bbox = _id(annotation.get("category_id")), annotation.get("bbox")
    if category not in names:
        raise InputError(f"its category_id {category} is not among the categories. Add it there.")
    numbers = (
        [n for n in map(finite_number, bbox) if n is not None] if isinstance(bbox, list) else []
    )
    if len(numbers) != 4 or len(bbox or ()) != 4 or min(numbers[2:]) < 0:
        raise InputError(
            f"its bbox is {str(bbox)[:60]}. It must be [x, y, width, height] in pixels."
        )
    x, y, width, height = numbers
    is_crowd, is_ignored = annotation.get("iscrowd") in _YES, annotation.get("ignore") in _YES
    kind = CROWD if is_crowd else DIFFICULT if is_ignored else NORMAL
    area = max(0, finite_number(annotation.get("area")) or 0) or math.nan  # Some tools write 0.
    return Box(names[category], x, y, x + width, y + height, kind, place, area)


def _rotation(annotation: dict[str, Any]) -> float | None:
    """CVAT writes a rotated box as it was before rotating, with its degrees as an attribute."""
    attributes = annotation.get("attributes")
    return finite_number(attributes.get("rotation")) if isinstance(attributes, dict) else None


def _id(value: object) -> object:
    """Normalise an id, so that 7, 7.0 and "7" are equal."""
    if isinstance(value, int | float):
        return value
    text = str(value)
    return int(text) if text.isdecimal() and len(text) < 30 else text
