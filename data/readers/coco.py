"""COCO JSON: one file per split."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from halfstep.class_names import clean_name
from halfstep.data.dataset import CROWD, DIFFICULT, NORMAL
from halfstep.data.readers.file_index import FileIndex, nearest, split_path, written_parts
from halfstep.data.readers.records import Box, ParsedLabels, Record, finite_number
from halfstep.data.readers.splits import role_in_name
from halfstep.errors import InputError
from halfstep.text_files import read_text

_MAX_BYTES = 2**33
_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")
_SNIFFED_BYTES = 2**16
_SIGNS = (b'"file_name"', b'"category_id"', b'"categories"', b'"images"')
_YES = (1, "1", "true")


def coco_files(index: FileIndex) -> list[str]:
    """Find the JSON files that look like COCO's, except the official files for other tasks."""
    files = [file for file in index.files(".json") if _looks_like_coco(file)]
    return [file for file in files if not split_path(file)[1].startswith(_OTHER_TASKS)] or files


def read_coco(index: FileIndex, files: Sequence[str]) -> ParsedLabels:
    parsed = ParsedLabels("COCO JSON", "annotation")
    described: dict[str, str] = {}
    # Read a split's file before a file for all images, and a plain name before a variant.
    for file in sorted(files, key=lambda file: (not role_in_name(file), len(file), file)):
        with parsed.collecting_problems():
            document = _load(file)
            if document is None:
                continue
            found = ParsedLabels("", "")
            _read_document(document, file, index, found)
            role = role_in_name(file)
            repeated = [described[each.image] for each in found.records if each.image in described]
            if 2 * len(repeated) > len(found.records):
                parsed.notes.append(
                    f"{file} describes the same images as {repeated[0]}, which is the one read. "
                    "Choose with data.annotations=FILE."
                )
                continue
            described |= {each.image: file for each in found.records}
            parsed.records += found.records
            parsed.problems += found.problems
            parsed.classes = list(dict.fromkeys([*parsed.classes, *found.classes]))
            if role:
                parsed.roles[file] = role
    return parsed


def _looks_like_coco(file: str) -> bool:
    try:
        with open(file, "rb") as content:
            start = content.read(_SNIFFED_BYTES)
            content.seek(max(0, content.seek(0, os.SEEK_END) - _SNIFFED_BYTES))
            ends = (start + content.read()).replace(b"\0", b"")  # UTF-16 has zero bytes.
    except OSError:
        return True  # so that reading it names the cause
    return sum(sign in ends for sign in _SIGNS) >= 2


def _load(file: str) -> dict[str, Any] | None:
    """Parse a COCO file. Return None for JSON of another kind."""
    try:
        document = json.loads(read_text(file, _MAX_BYTES), object_hook=_without_masks)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file}, line {error.lineno}: not valid JSON ({error.msg}). Export it again."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{file}: is nested too deeply, or holds an absurd number.") from None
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
    spoiled = set()
    for number, annotation in enumerate(document.pop("annotations"), start=1):
        image, place = _id(annotation.get("image_id")), annotation.get("id", f"number {number}")
        try:
            if image not in boxes:
                raise InputError(f"its image_id {image} is not among the images. Remove it.")
            boxes[image].append(_to_box(annotation, names, place))
        except InputError as problem:
            found.problems.append(f"{file}, annotation {place}: {problem}")
            spoiled.add(image)

    for entry in document["images"]:
        with found.collecting_problems():
            written = str(entry.get("file_name") or entry.get("coco_url") or "")
            candidates = index.images_named(next(reversed(written_parts(written)), ""))
            if not candidates:
                raise InputError(
                    f"{file}: its image '{written}' is missing. Add it, or set data.images to the "
                    "images' folder."
                )
            width, height = finite_number(entry.get("width")), finite_number(entry.get("height"))
            if (image := _id(entry.get("id"))) not in spoiled:
                size = (width, height) if width and height else None
                found.records.append(
                    Record(nearest(candidates, file, written), file, boxes[image], size)
                )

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
    return Box(names[category], x, y, x + width, y + height, kind, place)


def _id(value: object) -> object:
    """Normalise an id, so that 7, 7.0 and "7" are equal."""
    if isinstance(value, int | float):
        return value
    text = str(value)
    return int(text) if text.isdecimal() and len(text) < 30 else text
