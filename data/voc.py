"""Reading a folder of Pascal VOC annotations and their images, however it is laid out."""

import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from halfstep.data.dataset import DetectionDataset, ImageFiles, Objects, Split
from halfstep.data.image_files import Size, is_image, read_size, walk_files
from halfstep.data.splits import assign_splits, name_key
from halfstep.data.voc_xml import VocAnnotation, VocObject, parse_annotation
from halfstep.errors import InputError, bulleted


class _Labelled(NamedTuple):
    image: Path
    size: Size
    objects: list[VocObject]


def read_voc(root: Path, val_fraction: float, images: Path | None = None) -> DetectionDataset:
    """Read and check the annotations below `root`, reporting all broken files at once.

    Their images lie below `images`, or else below `root` too.
    """
    files = list(walk_files(root))
    reader = _Reader([file for file in (walk_files(images) if images else files) if is_image(file)])
    labelled, problems = {}, []
    for file in files:
        try:
            if file.suffix.lower() == ".xml" and (annotation := parse_annotation(file)):
                labelled[file] = reader.pair(file, annotation)
        except InputError as problem:
            problems.append(str(problem))
    if problems:
        raise InputError(f"{root}: these files need mending:\n{bulleted(problems)}")
    if not labelled:
        raise InputError(
            f"{root}: holds no Pascal VOC annotations. Name a folder with images and one "
            "<annotation> XML file for each, at any depth."
        )

    train_files, val_files, notes = assign_splits(root, list(labelled), files, val_fraction)
    train, val = ([labelled[file] for file in chosen] for chosen in (train_files, val_files))
    for name, items in (("training", train), ("validation", val)):
        if not any(item.objects for item in items):
            raise InputError(f"{root}: no {name} image has an object. Label some.")
    classes = sorted({each.name for item in train + val for each in item.objects})
    return DetectionDataset(
        f"{root} (Pascal VOC)",
        classes,
        _to_split(train, classes),
        _to_split(val, classes),
        notes + reader.notes(),
    )


class _Reader:
    """Pairs annotations with images, and counts what users should hear about."""

    def __init__(self, images: list[Path]) -> None:
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            self._by_name[name_key(image.stem)].append(image)
            self._by_name[name_key(image.name)].append(image)
        self._images = images
        self._paired: set[Path] = set()
        self._with_empty_box: list[Path] = []
        self._with_other_size: list[Path] = []

    def pair(self, file: Path, annotation: VocAnnotation) -> _Labelled:
        image = self._find_image(file, annotation.filename)
        self._paired.add(image)
        width, height = size = read_size(image)
        if annotation.stated_size not in (None, size):
            self._with_other_size.append(file)
        objects = []
        for number, each in enumerate(annotation.objects, start=1):
            x0, y0, x1, y1 = each.box
            if x0 > width or y0 > height or x1 < 0 or y1 < 0:
                raise InputError(
                    f"{file}, object {number}: lies outside its {width}×{height} image. Correct "
                    "the box, or restore the image's size."
                )
            if 0 < x1 - x0 < 1 and 0 < y1 - y0 < 1 and max(x1, y1) <= 1:
                raise InputError(f"{file}, object {number}: is in fractions. Give it in pixels.")
            x0, y0, x1, y1 = max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)
            if x1 > x0 and y1 > y0:
                objects.append(each._replace(box=(x0, y0, x1, y1)))
            else:
                self._with_empty_box.append(file)
        return _Labelled(image, size, objects)

    def notes(self) -> list[str]:
        folders = {image.parent for image in self._paired}
        unlabelled = [at for at in self._images if at.parent in folders and at not in self._paired]
        findings = {
            "Images left out for having no XML file": unlabelled,
            "Boxes dropped for having no area": self._with_empty_box,
            "Files whose <size> is not their upright image's, so that their boxes may be "
            "misplaced": self._with_other_size,
        }
        return [
            f"{finding}: {len(files):,} (first: {files[0].name})."
            for finding, files in findings.items()
            if files
        ]

    def _find_image(self, file: Path, filename: str) -> Path:
        """The nearest image named like the file, or else as the file says."""
        names = (name_key(file.stem), name_key(filename))
        candidates = next((self._by_name[name] for name in names if name in self._by_name), None)
        if not candidates:
            raise InputError(f"{file}: no image has its name. Add the image, or remove this file.")

        def likeness(image: Path) -> tuple[int, int, bool, bool]:
            return (
                len(Path(os.path.commonpath([file, image])).parts),
                len(set(file.parent.parts) & set(image.parent.parts)),
                name_key(image.name) == name_key(filename),
                "image" in image.parent.name.lower(),  # and so not a segmentation mask
            )

        best, *others = sorted(candidates, key=likeness, reverse=True)
        if others and likeness(best) == likeness(others[0]):
            raise InputError(f"{file}: could describe {best} or {others[0]}. Rename one of them.")
        return best


def _to_split(items: list[_Labelled], classes: list[str]) -> Split:
    label_of = {name: label for label, name in enumerate(classes)}
    objects = [
        Objects(
            np.array([each.box for each in item.objects], np.float32).reshape(-1, 4),
            np.array([label_of[each.name] for each in item.objects], np.int64),
            np.array([each.difficult for each in item.objects], np.bool_),
        )
        for item in items
    ]
    images = ImageFiles([item.image for item in items])
    return Split.gather(images, [item.size for item in items], objects)
