"""Pictures of what a run trains on, and of how it does."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from halfstep.data.batches import NO_OBJECT
from halfstep.data.colour import to_network_input
from halfstep.data.dataset import Split
from halfstep.data.image_sets import ImageDataset, ImageSplit
from halfstep.engine.contract import Batch
from halfstep.models.moco.monitor import Embeddings
from halfstep.visualization.charts import MAX_SERIES, chart, short
from halfstep.visualization.dataset_pictures import ground_truth_labels, image_name, labelled_image
from halfstep.visualization.drawing import Label, draw_labels, sheet
from halfstep.visualization.mistakes import Mistakes

_QUALITY = 85
_MAX_CONFUSED = 20
_QUERIES, _NEIGHBOURS = 6, 7


def draw_batch(batch: Batch, classes: list[str], file: Path) -> None:
    """As the model sees it."""
    batch = {name: tensor[:8].cpu() for name, tensor in batch.items()}
    tiles = []
    if "boxes" in batch:
        coloured = (
            (255 * to_network_input(batch["images"], batch["colour_maps"]))
            .byte()
            .permute(0, 2, 3, 1)
        )
        for pixels, boxes, labels in zip(
            coloured, batch["boxes"].tolist(), batch["labels"].tolist(), strict=True
        ):
            shown = [
                Label(classes[at], at, box)
                for box, at in zip(boxes, labels, strict=True)
                if at != NO_OBJECT
            ]
            tiles.append(draw_labels(Image.fromarray(pixels.contiguous().numpy()), shown, 360))
    else:
        for views in batch["images"].unbind(dim=1):
            for pixels, at in zip(views, batch["labels"].tolist(), strict=True):
                tiles.append(
                    draw_labels(
                        Image.fromarray(pixels.numpy()),
                        [Label(classes[at], at)] if classes else [],
                        160,
                    )
                )
    sheet(tiles, 4 if "boxes" in batch else len(batch["images"])).save(file, quality=_QUALITY)


def draw_comparisons(
    split: Split | ImageSplit, classes: list[str], mistakes: Mistakes, file: Path, *, worst: bool
) -> None:
    """Truth beside prediction, for the worst images or for evenly spaced ones."""
    count, side, columns = (6, 360, 4) if isinstance(split, Split) else (12, 160, 8)
    images = sorted(mistakes.badness, key=lambda at: -mistakes.badness[at] if worst else at)
    tiles, captions = [], []
    for at in (images if worst else images[:: max(1, len(images) // count)])[:count]:
        tiles += [
            labelled_image(split, at, labels, side)
            for labels in (ground_truth_labels(split, at, classes), mistakes.predictions[at])
        ]
        captions += [f"truth: {image_name(split, at)}", "prediction"]
    sheet(tiles, columns, captions).save(file, quality=_QUALITY)


def draw_precision_recall(classes: list[str], mistakes: Mistakes, file: Path) -> None:
    """The weakest classes get the colours."""
    areas = {
        label: float((np.diff(recall, prepend=0) * precision).sum())
        for label, (recall, precision) in mistakes.curves.items()
    }
    with chart(file, 7.5, 5) as figure:
        axes = figure.subplots()
        for place, label in enumerate(sorted(areas, key=lambda label: areas[label])):
            if place < MAX_SERIES:
                axes.plot(
                    *mistakes.curves[label], label=f"{short(classes[label])}  {areas[label]:.2f}"
                )
            else:
                axes.plot(*mistakes.curves[label], color="lightgrey", linewidth=0.7, zorder=0)
        axes.set(
            title="Precision against recall",
            xlabel="recall",
            ylabel="precision",
            xlim=(0, 1.01),
            ylim=(0, 1.02),
        )
        figure.legend(loc="outside right upper", frameon=False, title="class, and area")


def draw_confusion(classes: list[str], mistakes: Mistakes, file: Path) -> None:
    matrix, names = mistakes.confusion, [*classes, "(background)"]
    errors = (matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal())[: len(classes)]
    shown = [
        *sorted(np.argsort(-errors, kind="stable")[:_MAX_CONFUSED]),
        *range(len(classes), len(matrix)),
    ]
    shares = (matrix / matrix.sum(axis=1, keepdims=True).clip(min=1))[np.ix_(shown, shown)]
    side = 3.5 + 0.25 * len(shown)
    with chart(file, side + 1, side) as figure:
        axes = figure.subplots()
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for (row, column), count in np.ndenumerate(matrix[np.ix_(shown, shown)]):
            if count:
                colour = "white" if shares[row, column] > 0.55 else "black"
                axes.text(
                    column, row, str(count), ha="center", va="center", color=colour, fontsize=8
                )
        ticks = range(len(shown)), [short(names[at]) for at in shown]
        axes.set_xticks(*ticks, rotation=45, ha="right")
        axes.set_yticks(*ticks)
        some = f"\nthe {_MAX_CONFUSED} classes with most errors" * (len(classes) > _MAX_CONFUSED)
        axes.set(title=f"Confusion: {mistakes.condition}{some}", xlabel="predicted", ylabel="truth")


def draw_neighbours(dataset: ImageDataset, outputs: list[Embeddings], file: Path) -> None:
    """Each row: a validation image, and then the nearest others by their features."""
    features, _, _, sources, indices = (
        torch.cat(column).cpu() for column in zip(*outputs, strict=True)
    )
    (queries,) = torch.where(sources == 0)
    tiles, captions = [], []
    for query in queries[:: max(1, len(queries) // _QUERIES)][:_QUERIES]:
        similarities = features @ features[query]
        similarities[query] = 2  # so that it comes first
        nearest = similarities.topk(min(1 + _NEIGHBOURS, len(features)))
        for similarity, row in zip(nearest.values.tolist(), nearest.indices.tolist(), strict=True):
            split, at = dataset.train if sources[row] else dataset.val, int(indices[row])
            tiles.append(
                labelled_image(split, at, ground_truth_labels(split, at, dataset.classes), 128)
            )
            captions.append("query" if row == query else f"{similarity:.2f}")
    sheet(tiles, min(1 + _NEIGHBOURS, len(features)), captions).save(file, quality=_QUALITY)
