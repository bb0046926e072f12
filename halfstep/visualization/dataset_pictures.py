"""A dataset at a glance: labelled samples, and the sizes of its boxes."""

from pathlib import Path

import numpy as np
from PIL import Image

from halfstep.data.dataset import CROWD, DIFFICULT, DetectionDataset, Split
from halfstep.data.image_files import Size
from halfstep.data.image_sets import ImageDataset, ImageSplit
from halfstep.visualization.charts import MAX_SERIES, chart, never_failing, short
from halfstep.visualization.drawing import Label, draw_labels, sheet

_SAMPLES = 12
_MAX_POINTS = 3_000  # a class
_KIND_SUFFIXES = {CROWD: " (crowd)", DIFFICULT: " (difficult)"}


def draw_dataset(dataset: DetectionDataset | ImageDataset, folder: Path) -> list[str]:
    """Returns the names of the files written."""
    written, split = [], dataset.train
    with never_failing("the samples"):
        indices = sorted(set(np.linspace(0, len(split) - 1, _SAMPLES).astype(int).tolist()))
        tiles = [
            labelled_image(split, at, ground_truth_labels(split, at, dataset.classes), 400)
            for at in indices
        ]
        sheet(tiles, 4, [image_name(split, at) for at in indices]).save(
            folder / "samples.jpg", quality=90
        )
        written.append("samples.jpg")
    if isinstance(split, Split):
        with never_failing("the box sizes"):
            _draw_box_sizes(split, dataset.classes, folder / "box_sizes.png")
            written.append("box_sizes.png")
    return written


def image_name(split: Split | ImageSplit, index: int) -> str:
    path = split.images.path(index)
    return path.name if path else f"image {index}"


def ground_truth_labels(split: Split | ImageSplit, index: int, classes: list[str]) -> list[Label]:
    if isinstance(split, ImageSplit):
        return [Label(classes[label], label) for label in [int(split.labels[index])] if classes]
    rows = zip(*(column.tolist() for column in split.objects(index)), strict=True)
    return [
        Label(classes[label] + _KIND_SUFFIXES.get(kind, ""), label, box)
        for box, label, kind in rows
    ]


def labelled_image(
    split: Split | ImageSplit, index: int, labels: list[Label], long_side: int
) -> Image.Image:
    return draw_labels(
        split.images.read(index, Size(*split.sizes[index].tolist())), labels, long_side
    )


def _draw_box_sizes(split: Split, classes: list[str], file: Path) -> None:
    boxes, labels, _ = split.all_objects
    longest = np.repeat(split.sizes.max(axis=1), np.diff(split.offsets))
    shares = 100 * (boxes[:, 2:] - boxes[:, :2]) / longest[:, None]
    commonest = [
        at for at in np.argsort(-np.bincount(labels), kind="stable") if (labels == at).any()
    ]
    with chart(file, 7, 5.5) as figure:
        axes = figure.subplots()
        for label in commonest[:MAX_SERIES]:
            points = shares[labels == label]
            axes.scatter(
                points[:_MAX_POINTS, 0],
                points[:_MAX_POINTS, 1],
                s=8,
                alpha=0.5,
                label=f"{short(classes[label])} ({len(points):,})",
            )
        if len(rest := shares[np.isin(labels, commonest[MAX_SERIES:])]):
            axes.scatter(
                rest[:_MAX_POINTS, 0],
                rest[:_MAX_POINTS, 1],
                s=6,
                color="lightgrey",
                zorder=0,
                label="other classes",
            )
        axes.set(
            title="Training boxes, in % of their image's longest side",
            xlabel="width",
            ylabel="height",
        )
        axes.set(xlim=(0, None), ylim=(0, None))
        figure.legend(loc="outside right upper", frameon=False, markerscale=2)
