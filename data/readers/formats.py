"""Choosing the format of a detection dataset's labels, by how many images each one covers."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

from halfstep.data.readers.coco import read_coco
from halfstep.data.readers.descriptors import Descriptor
from halfstep.data.readers.file_index import FileIndex, split_path
from halfstep.data.readers.json_files import sort_json_files
from halfstep.data.readers.labelme import read_labelme
from halfstep.data.readers.options import Options
from halfstep.data.readers.records import ParsedLabels
from halfstep.data.readers.voc import read_voc
from halfstep.data.readers.yolo import label_files, read_yolo
from halfstep.errors import InputError

Format = Literal["auto", "voc", "coco", "yolo", "labelme"]


class NoLabelsError(InputError):
    """The folder holds no detection labels at all."""


@dataclass(frozen=True)
class Source(Options):
    """The `data` keys that say what to read. Paths are absolute, and exist."""

    labels: str  # a folder, or one descriptor or COCO file
    images: str | None = None
    format: Format = "auto"
    names: str | None = None


def read_labels(source: Source, index: FileIndex, descriptor: Descriptor | None) -> ParsedLabels:
    is_file, encoding = os.path.isfile(source.labels), source.encoding
    coco, labelme = sort_json_files([] if is_file else index.files(".json"), index)
    coco = [source.labels] if is_file else coco
    files = {"voc": index.files(".xml"), "coco": coco, "yolo": label_files(index)}
    files["labelme"] = labelme if source.version > 1 else []
    readers: dict[str, Callable[[], ParsedLabels]] = {
        "voc": lambda: read_voc(index, encoding),
        "coco": cache(lambda: read_coco(index, coco, encoding)),
        "yolo": lambda: read_yolo(index, files["yolo"], descriptor, source.names, encoding),
        "labelme": lambda: read_labelme(index, files["labelme"], encoding),
    }
    if source.format != "auto":
        coverage = {str(source.format): 1.0}
    elif is_file:
        coverage = {"yolo" if descriptor else "coco": 1.0}
    else:
        coverage = _coverage(files, index, readers["coco"])
    # On a tie the earlier, richer format wins.
    present = sorted((name for name in coverage if coverage[name]), key=lambda n: -coverage[n])
    for place, name in enumerate(present):
        parsed = readers[name]()
        if not (parsed.records or parsed.problems or parsed.orphans):
            continue
        if others := [other for other in present[place + 1 :] if coverage[other] >= 1]:
            why = (
                f"The labels are read as {name}, and could also be {' or '.join(others)}. "
                "data.format chooses another. Their files"
            )
            parsed.leave_out(why, [file for other in others for file in files[other]])
        if source.names and name != "yolo":
            parsed.notes.append(f"data.names is not used, since {parsed.title} names its classes.")
        return parsed
    what = "detection" if source.format == "auto" else source.format
    raise NoLabelsError(
        f"{source.labels}: holds no {what} labels for its {len(index.images):,} images. Name the "
        "folder with both the images and their Pascal VOC XML, YOLO text, COCO JSON or LabelMe "
        "JSON; or name the two apart, with data.images and data.annotations."
    )


def _coverage(
    files: dict[str, list[str]], index: FileIndex, coco: Callable[[], ParsedLabels]
) -> dict[str, float]:
    """Estimate how many images each format labels. Files without their images count as a half."""
    coverage: dict[str, float] = {}
    for name, each in files.items():
        paired = sum(bool(index.images_named(split_path(file)[1])) for file in each)
        coverage[name] = paired or min(0.5, len(each))
    if not files["coco"]:
        return coverage
    has_rival = any(count >= 1 for name, count in coverage.items() if name != "coco")
    coverage["coco"] = len(index.images) - 0.5 if index.images else len(files["coco"])
    if index.version > 1 and has_rival:
        coverage["coco"] = min(coverage["coco"], max(0.5, len(coco().records)))
    elif coverage["voc"] >= 1:
        coverage["coco"] = min(coverage["coco"], coverage["voc"])
    return coverage
