"""A scored split as COCO's two JSON files, for pycocotools and the tools that read its format."""

import json
import os
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from halfstep.data.dataset import NORMAL, Split
from halfstep.files import write_text
from halfstep.models.detector import Detections
from halfstep.visualization.scores import Writers


def coco_files(
    split: Split, classes: Sequence[str], found: Mapping[int, Detections], coco_ids: dict[str, Any]
) -> Writers:
    """`coco_ids` are the dataset's. The results then also fit its own annotation file."""
    image_ids, category_ids = _choose_ids(split, classes, coco_ids)

    def entry(image: int, label: int, box: list[float]) -> dict[str, Any]:
        x0, y0, x1, y1 = box
        ids = {"image_id": image_ids[image], "category_id": category_ids[label]}
        return ids | {"bbox": [x0, y0, x1 - x0, y1 - y0]}

    def write_results(file: Path) -> None:
        results = [
            entry(image, label, box) | {"score": score}
            for image in range(len(split))
            for box, score, label in zip(*(each.tolist() for each in found[image]), strict=True)
        ]
        write_text(file, json.dumps(results))

    def write_ground_truth(file: Path) -> None:
        paths, areas = _paths(split), split.object_areas().tolist()
        base = os.path.commonpath([Path(path).parent for path in paths]) if all(paths) else ""
        images = [
            {"id": image_id, "file_name": path and os.path.relpath(path, base)}
            | {"width": width, "height": height}
            for image_id, path, (width, height) in zip(
                image_ids, paths, split.sizes.tolist(), strict=True
            )
        ]
        # COCO's scorers ignore nothing but crowds, so a difficult object is written as one.
        annotations = [
            entry(image, label, box) | {"id": at + 1, "area": areas[at]} | _crowd(kind)
            for image, start in enumerate(split.offsets[:-1].tolist())
            for at, (box, label, kind) in enumerate(split.ground_truth(image), start)
        ]
        categories = [
            {"id": i, "name": name} for i, name in zip(category_ids, classes, strict=True)
        ]
        document = {"images": images, "annotations": annotations, "categories": categories}
        write_text(file, json.dumps({"info": {}, **document}))

    return {"coco_results.json": write_results, "coco_ground_truth.json": write_ground_truth}


def _choose_ids(
    split: Split, classes: Sequence[str], coco_ids: dict[str, Any]
) -> tuple[list[Any], list[Any]]:
    """The ids of the annotation file that has all these images, or else numbers from 1."""
    paths = _paths(split)
    for ids in coco_ids.values():
        if all(path in ids["images"] for path in paths):
            named = ids["categories"]
            unused = (number for number in count(1) if number not in named.values())
            categories = [named[name] if name in named else next(unused) for name in classes]
            return [ids["images"][path] for path in paths], categories
    return list(range(1, len(paths) + 1)), list(range(1, len(classes) + 1))


def _paths(split: Split) -> list[str]:
    """Each image's file, or an empty string if it has none."""
    return [str(split.images.path(image) or "") for image in range(len(split))]


def _crowd(kind: int) -> dict[str, int]:
    return {"iscrowd": int(kind != NORMAL)}
