"""Plots of a dataset: labelled samples, and the sizes of its boxes."""

from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image

from halfstep.data.dataset import (
    CROWD,
    DIFFICULT,
    DetectionDataset,
    ImageDataset,
    ImageSplit,
    Split,
)
from halfstep.data.image_files import Size
from halfstep.visualization.charts import MAX_SERIES, chart, display_name, never_failing
from halfstep.visualization.drawing import Label, draw_labels, save_grid

_SAMPLES = 12
_MAX_POINTS_PER_CLASS = 3_000
_KIND_SUFFIXES = {CROWD: " (crowd)", DIFFICULT: " (difficult)"}


def draw_dataset(dataset: DetectionDataset | ImageDataset, folder: Path) -> list[str]:
    """Draw the training split into `folder`, and return the names of the files written."""
    written, split = [], dataset.train
    with never_failing("the samples"):
        indices = sorted(set(np.linspace(0, len(split) - 1, _SAMPLES).astype(int).tolist()))
        tiles = [draw_sample(split, i, dataset.classes, 400) for i in indices]
        names = [image_name(split, i) for i in indices]
        save_grid(tiles, 4, folder / "samples.jpg", names, quality=90)
        written.append("samples.jpg")
    if split.has_boxes:
        with never_failing("the box sizes"):
            _draw_box_sizes(cast(Split, split), dataset.classes, folder / "box_sizes.png")
            written.append("box_sizes.png")
    return written


def image_name(split: Split | ImageSplit, index: int) -> str:
    path = split.images.path(index)
    return path.name if path else f"image {index}"


def draw_sample(
    split: Split | ImageSplit,
    index: int,
    classes: list[str],
    long_side: int,
    predictions: list[Label] | None = None,
) -> Image.Image:
    """Draw one image with `predictions`, or with its ground truth if they are None."""
    labels = _ground_truth(split, index, classes) if predictions is None else predictions
    image = split.images.read(index, Size(*split.sizes[index].tolist()))
    return draw_labels(image, labels, long_side)


def _ground_truth(split: Split | ImageSplit, index: int, classes: list[str]) -> list[Label]:
    rows = split.ground_truth(index) if classes else []
    return [Label(classes[i] + _KIND_SUFFIXES.get(kind, ""), i, box) for box, i, kind in rows]


def _draw_box_sizes(split: Split, classes: list[str], file: Path) -> None:
    boxes, labels, _ = split.all_objects
    long_sides = np.repeat(split.sizes.max(axis=1), np.diff(split.offsets))
    sizes = 100 * (boxes[:, 2:] - boxes[:, :2]) / long_sides[:, None]
    counts = np.bincount(labels)
    by_frequency = [label for label in np.argsort(-counts, kind="stable") if counts[label]]
    with chart(file, 7, 5.5) as figure:
        axes = figure.subplots()
        for label in by_frequency[:MAX_SERIES]:
            widths, heights = sizes[labels == label][:_MAX_POINTS_PER_CLASS].T
            name = f"{display_name(classes[label])} ({counts[label]:,})"
            axes.scatter(widths, heights, s=8, alpha=0.5, label=name)
        if rare := by_frequency[MAX_SERIES:]:
            widths, heights = sizes[np.isin(labels, rare)][:_MAX_POINTS_PER_CLASS].T
            axes.scatter(widths, heights, s=6, color="lightgrey", zorder=0, label="other classes")
        axes.set_title("Training boxes, in % of their image's longest side")
        axes.set(xlabel="width", ylabel="height", xlim=(0, None), ylim=(0, None))
        figure.legend(loc="outside right upper", frameon=False, markerscale=2)
