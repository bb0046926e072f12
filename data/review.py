"""The last step of reading a dataset: its pixel range, and the labels that look like mistakes."""

from dataclasses import replace

import numpy as np

from halfstep.class_names import alike_names
from halfstep.data.class_choice import DatasetT
from halfstep.data.dataset import ImageFiles, Split
from halfstep.data.pixel_range import NO_LEVELS, PixelRange, choose_range
from halfstep.terminal import argument

_MAX_PAIRS_NAMED = 8


def with_pixel_range(dataset: DatasetT, given: PixelRange) -> DatasetT:
    """Choose one range for all splits, unless it is `given`, and make their images use it."""
    # Unlabelled images are watched on a part of the training split.
    counted = list(dataset.splits.values()) if dataset.classes else [dataset.train]
    files = [split.images for split in counted if isinstance(split.images, ImageFiles)]
    if all(each.levels is None for each in files):
        unused = "data.pixel_range has no effect, since every image has 8 bits."
        chosen, notes = given, [unused] if isinstance(given, tuple) else []
    else:
        paths = ImageFiles(np.concatenate([each.paths for each in files]), np.empty(0, np.int64))
        levels = [
            np.tile(NO_LEVELS, (len(each.paths), 1)) if each.levels is None else each.levels
            for each in files
        ]
        chosen, notes = choose_range(np.concatenate(levels), given, paths.path)
    splits = {
        role: replace(split, images=replace(split.images, pixel_range=chosen))
        if isinstance(split.images, ImageFiles)
        else split
        for role, split in dataset.splits.items()
    }
    return replace(dataset, splits=splits, pixel_range=chosen, notes=dataset.notes + notes)


def with_label_warnings(dataset: DatasetT) -> DatasetT:
    splits, notes = dataset.splits.values(), list(dataset.notes)
    labels = np.concatenate([np.empty(0, np.int64), *(split.labels for split in splits)])
    counts = np.bincount(labels, minlength=len(dataset.classes)).tolist()
    count_of = dict(zip(dataset.classes, counts, strict=False))
    if pairs := alike_names(count_of)[:_MAX_PAIRS_NAMED]:
        listing = "; ".join(
            " and ".join(f"'{name}' ({count_of[name]:,})" for name in pair) for pair in pairs
        )
        merging = ",".join(f"{rarer}:{commoner}" for rarer, commoner in pairs)
        notes.append(
            f"Class names that look alike: {listing}. If they are one class, merge them with "
            f"{argument('data.rename', f'{{{merging}}}')}"
        )
    repeats = [(each, at) for each in splits if each.has_boxes for at in _repeated_boxes(each)]
    if repeats:
        split, index = repeats[0]
        notes.append(
            f"Duplicate boxes, with the class and corners of another: {len(repeats):,} (first: in "
            f"{split.images.path(index)}). They are kept, and each counts as a miss in scoring."
        )
    return replace(dataset, notes=notes)


def _repeated_boxes(split: Split) -> list[int]:
    """Return the index of the image of each box that repeats an earlier one."""
    images = np.repeat(np.arange(len(split)), np.diff(split.offsets))
    rows = np.column_stack([images, split.labels, (split.all_objects.boxes * 10).round()])
    rows = rows[np.lexsort(rows.T[::-1])]
    return [int(at) for at in rows[1:, 0][(rows[1:] == rows[:-1]).all(axis=1)]]
