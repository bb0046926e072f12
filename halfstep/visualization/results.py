"""Plots of a model's mistakes on a split, for detectors and classifiers alike."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from halfstep.data.dataset import ImageSplit, Split
from halfstep.models.box_matching import Ints
from halfstep.models.precision_recall import SCORE_THRESHOLDS, Counts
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
    curves = mistakes.curves
    areas = {label: (np.diff(x, prepend=0) * y).sum() for label, (x, y) in curves.items()}
    names = {label: f"{display_name(classes[label])}  {areas[label]:.2f}" for label in curves}
    with chart(file, 7.5, 5) as figure:
        axes = figure.subplots()
        _plot_classes(axes, curves, names, mistakes.confusion.sum(axis=1))
        axes.set_title("Precision against recall")
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02))
        figure.legend(loc="outside right upper", frameon=False, title="class, and area")


def draw_f1(classes: list[str], counts: Counts, best: float | None, file: Path) -> None:
    """Plot the rates of all classes together, and each one's F1, from (classes, thresholds)."""
    total, by_class = counts.total(), counts.rates()["f1"]
    present = np.flatnonzero(counts.actual[:, 0]).tolist()
    has_several = len(present) > 1
    with chart(file, 11 if has_several else 6, 4.2) as figure:
        panels = figure.subplots(1, 1 + has_several, squeeze=False)[0]
        rates = total.rates()
        rates["precision"][total.predicted == 0] = np.nan  # Nothing is predicted there.
        panels[0].plot(SCORE_THRESHOLDS, rates["f1"], "black", linewidth=2, label="F1")
        for name in ("precision", "recall"):
            panels[0].plot(SCORE_THRESHOLDS, rates[name], linewidth=1, label=name)
        panels[0].set_title("All classes, at IoU 0.5")
        if has_several:
            curves = {label: (SCORE_THRESHOLDS, by_class[label]) for label in present}
            names = {label: display_name(classes[label]) for label in present}
            _plot_classes(panels[1], curves, names, counts.actual[:, 0])
            panels[1].set_title("F1 by class")
        for axes in panels:
            if best:
                legend = f"best F1, at {best:g}" if axes is panels[0] else None
                axes.axvline(best, color="grey", linestyle="--", linewidth=1, label=legend)
            axes.set(xlabel="min_score", xlim=(0, 1), ylim=(0, 1.02))
            axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def draw_confusion(classes: list[str], mistakes: Mistakes, file: Path) -> None:
    """Plot the counts, shaded on a square-root scale so that a rare class still shows."""
    matrix, names = mistakes.confusion, [*classes, "(background)"]
    errors = (matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal())[: len(classes)]
    shown = sorted(np.argsort(-errors, kind="stable")[:_MAX_CONFUSION_CLASSES])
    shown += range(len(classes), len(matrix))  # A detector's background is always shown.
    counts = matrix[np.ix_(shown, shown)]
    shades = np.sqrt(counts / max(1, counts.max()))
    title = f"Confusion: {mistakes.condition}"
    if len(classes) > _MAX_CONFUSION_CLASSES:
        title += f"\nthe {_MAX_CONFUSION_CLASSES} classes with most errors"
    side = 3.5 + 0.25 * len(shown)
    with chart(file, side + 1, side) as figure:
        axes = figure.subplots()
        axes.imshow(shades, cmap="Blues", vmin=0, vmax=1)
        for (y, x), count in np.ndenumerate(counts):
            if count:
                colour = "white" if shades[y, x] > 0.55 else "black"
                axes.text(x, y, str(count), ha="center", va="center", color=colour, fontsize=8)
        ticks = range(len(shown)), [display_name(names[label]) for label in shown]
        axes.set_xticks(*ticks, rotation=45, ha="right")
        axes.set_yticks(*ticks)
        axes.set(title=title, xlabel="predicted", ylabel="ground truth")


def _plot_classes(
    axes: Axes, curves: Mapping[int, tuple[Any, Any]], names: Mapping[int, str], support: Ints
) -> None:
    """The most common classes are coloured and named. The rest, with noisier curves, are grey."""
    labels = sorted(curves, key=lambda label: -support[label])
    for label in sorted(labels[:MAX_SERIES]):
        axes.plot(*curves[label], linewidth=1.3, label=names[label])
    for label in labels[MAX_SERIES:]:
        axes.plot(*curves[label], color="gainsboro", linewidth=0.5, zorder=0)
