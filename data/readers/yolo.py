"""YOLO and darknet text: one file per image, with a class number and four fractions per line."""

import os
import re
from functools import cache

from halfstep.class_names import read_names
from halfstep.data.dataset import NORMAL
from halfstep.data.readers.descriptors import Descriptor
from halfstep.data.readers.file_index import FileIndex, nearest, shared_length, split_path
from halfstep.data.readers.records import Box, ParsedLabels, Record, finite_number
from halfstep.errors import InputError
from halfstep.text_files import read_text

_MAX_BYTES = 2**24
_MAX_CLASSES = 100_000
_NAMES_STEMS = ("classes", "labels", "names", "class_names", "classnames", "predefined_classes")
_SLACK = 0.5  # A box may hang over the edge; one this far out is not in fractions.
_LOOKS_LIKE_A_ROW = re.compile(r"\s*\d+(\.0*)?([\s,;]+[-+\d.e]+){4}")


def label_files(index: FileIndex) -> list[str]:
    return [file for file in index.files(".txt") if index.images_named(split_path(file)[1])]


def read_yolo(
    index: FileIndex, descriptor: Descriptor | None, names_file: str | None
) -> ParsedLabels:
    parsed = ParsedLabels("YOLO text", "line", in_fractions=True)
    names_files = [names_file] if names_file else _names_files(index)
    chosen_names = descriptor.names if descriptor and not names_file else []
    names_in = cache(read_names)

    @cache
    def names_near(folder: str) -> list[str]:
        """Find the class names for a folder, since each may number its classes differently."""
        if chosen_names or not names_files:
            return chosen_names
        closest = max(names_files, key=lambda file: _closeness(file, folder))
        for rival in names_files:
            if _closeness(rival, folder) == _closeness(closest, folder) and names_in(
                rival
            ) != names_in(closest):
                raise InputError(
                    f"{closest} and {rival} name different classes. Choose with data.names=FILE."
                )
        return names_in(closest)

    files, labelled = label_files(index), set()
    for names in (names_near(folder) for folder in dict.fromkeys(map(os.path.dirname, files))):
        parsed.classes = list(dict.fromkeys([*parsed.classes, *names]))
    for file in files:
        folder, stem, _ = split_path(file)
        with parsed.collecting_problems():
            image = nearest(index.images_named(stem), file)
            labelled.add(image)
            boxes = _read_rows(file, names_near(folder), descriptor)
            parsed.records.append(Record(image, file, boxes))
    parsed.problems += _orphans(index, files)

    if not parsed.classes:
        used = max((int(box.name) + 1 for each in parsed.records for box in each.boxes), default=0)
        count = max(used, (descriptor and descriptor.class_count) or 0)
        parsed.classes = [str(number) for number in range(min(count, _MAX_CLASSES))]
        parsed.notes.append(
            "No class names were found, so classes are numbered. data.names=FILE names them."
        )
    # In this format an image without a label file is background, if it lies among labelled ones.
    folders = set(map(os.path.dirname, labelled))
    background = [
        at for at in index.images if at not in labelled and os.path.dirname(at) in folders
    ]
    parsed.records += [Record(image, image, []) for image in background]
    parsed.count("Images taken as background for having no label file", background)
    return parsed


def _names_files(index: FileIndex) -> list[str]:
    plain = [file for file in index.files(".txt") if split_path(file)[1].lower() in _NAMES_STEMS]
    return [*index.files(".names", ".labels"), *plain]


def _closeness(file: str, folder: str) -> tuple[int, int]:
    parts = os.path.dirname(file).split(os.sep)
    return shared_length(parts, folder.split(os.sep)), -len(parts)


def _orphans(index: FileIndex, files: list[str]) -> list[str]:
    """Report label files whose image is missing. Their content tells them from a README."""
    paired, folders = set(files), set(map(os.path.dirname, files))
    return [
        f"{file}: no image has its name. Add the image, or remove this file."
        for file in index.files(".txt")
        if file not in paired
        and os.path.dirname(file) in folders
        and _LOOKS_LIKE_A_ROW.match(read_text(file))
    ]


def _read_rows(file: str, names: list[str], descriptor: Descriptor | None) -> list[Box]:
    boxes, problems = [], []
    for number, line in enumerate(read_text(file, _MAX_BYTES).splitlines(), start=1):
        if row := line.partition("#")[0].strip():
            try:
                boxes.append(
                    _to_box(row, number, names, bool(descriptor and descriptor.has_keypoints))
                )
            except InputError as problem:
                problems.append(f"{file}, line {number}: {problem}")
    if problems:
        more = f" (And {len(problems) - 1} more lines.)" if len(problems) > 1 else ""
        raise InputError(problems[0] + more)
    return boxes


def _to_box(row: str, line: int, names: list[str], has_keypoints: bool) -> Box:
    cells = row.split()
    if "," in row or ";" in row or '"' in row:
        cells = [cell.strip(',"') for cell in row.replace(";", " ").split() if cell.strip(',"')]
        # Commas separate the columns if nothing else does; otherwise they are decimal commas.
        cells = (
            [cell.replace(",", ".") for cell in cells]
            if len(cells) >= 5
            else re.findall(r'[^\s,;"]+', row)
        )
    numbers = [number for number in map(finite_number, cells) if number is not None]
    is_polygon = len(cells) >= 7 and len(cells) % 2 == 1 and not has_keypoints
    if len(numbers) < len(cells) or not (
        len(cells) in (5, 6) or is_polygon or (has_keypoints and len(cells) > 5)
    ):
        raise InputError(
            f"'{row[:60]}' is not: class, centre x, centre y, width, height. Correct it."
        )
    label, *values = numbers if is_polygon else numbers[:5]  # A sixth column is a score or a track.
    if not label.is_integer() or not 0 <= label < (len(names) or _MAX_CLASSES):
        known = f"0 to {len(names) - 1}" if names else "whole numbers from 0"
        raise InputError(f"class {cells[0]} is not one of {known}. Correct it, or add its name.")
    if max(values) > 1 + _SLACK or min(values) < -_SLACK:
        raise InputError(
            "its numbers look like pixels. Divide them by the image's width and height."
        )
    name = names[int(label)] if names else str(int(label))
    if is_polygon:
        xs, ys = values[::2], values[1::2]
        return Box(name, min(xs), min(ys), max(xs), max(ys), NORMAL, line)
    x, y, width, height = values
    if width < 0 or height < 0:
        raise InputError("its width or height is negative. Correct it.")
    return Box(name, x - width / 2, y - height / 2, x + width / 2, y + height / 2, NORMAL, line)
