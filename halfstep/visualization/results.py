"""Plots of a model's mistakes on the validation split, for detectors and classifiers alike."""

from pathlib import Path

import numpy as np

from halfstep.data.dataset import ImageSplit, Split
from halfstep.visualization.charts import MAX_SERIES, chart, display_name
from halfstep.visualization.dataset_pictures import draw_sample, image_name
from halfstep.visualization.drawing import save_grid
from halfstep.visualization.mistakes import Mistakes

_MAX_CONFUSION_CLASSES = 20


def draw_comparisons(
    split: Split | ImageSplit, classes: list[str], mistakes: Mistakes, file: Path, *, worst: bool
) -> None:
    """Draw ground truth beside predictions, for the worst images or for evenly spaced ones."""
    count, side, columns = (6, 360, 4) if split.has_boxes else (12, 160, 8)
    images = sorted(mistakes.errors, key=lambda image: -mistakes.errors[image] if worst else image)
    tiles, captions = [], []
    for image in (images if worst else images[:: max(1, len(images) // count)])[:count]:
        tiles.append(draw_sample(split, image, classes, side))
        tiles.append(draw_sample(split, image, classes, side, mistakes.predictions[image]))
        captions += [f"truth: {image_name(split, image)}", "prediction"]
    save_grid(tiles, columns, file, captions)


def draw_precision_recall(classes: list[str], mistakes: Mistakes, file: Path) -> None:
    """Plot one curve per class. The weakest classes are coloured and named; the rest are grey."""
    curves = mistakes.curves
    areas = {label: (np.diff(x, prepend=0) * y).sum() for label, (x, y) in curves.items()}
    weakest_first = sorted(areas, key=lambda label: areas[label])
    with chart(file, 7.5, 5) as figure:
        axes = figure.subplots()
        for label in weakest_first[:MAX_SERIES]:
            axes.plot(*curves[label], label=f"{display_name(classes[label])}  {areas[label]:.2f}")
        for label in weakest_first[MAX_SERIES:]:
            axes.plot(*curves[label], color="lightgrey", linewidth=0.7, zorder=0)
        axes.set_title("Precision against recall")
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02))
        figure.legend(loc="outside right upper", frameon=False, title="class, and area")


def draw_confusion(classes: list[str], mistakes: Mistakes, file: Path) -> None:
    """Plot the counts, and shade each cell by its fraction of the row."""
    matrix, names = mistakes.confusion, [*classes, "(background)"]
    errors = (matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal())[: len(classes)]
    shown = sorted(np.argsort(-errors, kind="stable")[:_MAX_CONFUSION_CLASSES])
    shown += range(len(classes), len(matrix))  # A detector's background is always shown.
    shades = (matrix / matrix.sum(axis=1, keepdims=True).clip(min=1))[np.ix_(shown, shown)]
    title = f"Confusion: {mistakes.condition}"
    if len(classes) > _MAX_CONFUSION_CLASSES:
        title += f"\nthe {_MAX_CONFUSION_CLASSES} classes with most errors"
    side = 3.5 + 0.25 * len(shown)
    with chart(file, side + 1, side) as figure:
        axes = figure.subplots()
        axes.imshow(shades, cmap="Blues", vmin=0, vmax=1)
        for (y, x), count in np.ndenumerate(matrix[np.ix_(shown, shown)]):
            if count:
                colour = "white" if shades[y, x] > 0.55 else "black"
                axes.text(x, y, str(count), ha="center", va="center", color=colour, fontsize=8)
        ticks = range(len(shown)), [display_name(names[label]) for label in shown]
        axes.set_xticks(*ticks, rotation=45, ha="right")
        axes.set_yticks(*ticks)
        axes.set(title=title, xlabel="predicted", ylabel="ground truth")
