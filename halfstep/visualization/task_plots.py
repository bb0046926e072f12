"""The plots of each task, as a mapping from file name to the function that draws that file.

`outputs` holds the evaluator's output for each validation batch, and is empty if none has run.
All work is deferred to the drawing functions, so that one failure loses only one plot.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from halfstep.data.batches import NO_OBJECT
from halfstep.data.colour import to_network_input
from halfstep.data.dataset import DetectionDataset, ImageDataset
from halfstep.engine.contract import Batch
from halfstep.visualization.dataset_pictures import draw_sample
from halfstep.visualization.drawing import Label, draw_labels, save_grid
from halfstep.visualization.mistakes import Mistakes, classification_mistakes, detection_mistakes
from halfstep.visualization.results import draw_comparisons, draw_confusion, draw_precision_recall

Plots = dict[str, Callable[[Path], None]]
LoadBatch = Callable[[], Batch]  # Returns one augmented training batch.

_MAX_BATCH_IMAGES = 8
_QUERIES, _NEIGHBOURS = 6, 7


def detection_plots(dataset: DetectionDataset, load_batch: LoadBatch, outputs: list[Any]) -> Plots:
    def analyse() -> Mistakes:
        by_image = {image: found for batch in outputs for image, found in batch.detections.items()}
        return detection_mistakes(dataset.val, dataset.classes, by_image)

    plots: Plots = {"batch.jpg": partial(_draw_detection_batch, load_batch, dataset.classes)}
    return plots | _mistake_plots(dataset, cache(analyse)) if outputs else plots


def classification_plots(dataset: ImageDataset, load_batch: LoadBatch, outputs: list[Any]) -> Plots:
    def analyse() -> Mistakes:
        *columns, _loss_sums = zip(*outputs, strict=True)
        return classification_mistakes(dataset.classes, *map(torch.cat, columns))

    plots: Plots = {"batch.jpg": partial(_draw_views, load_batch, dataset.classes)}
    return plots | _mistake_plots(dataset, cache(analyse)) if outputs else plots


def moco_plots(dataset: ImageDataset, load_batch: LoadBatch, outputs: list[Any]) -> Plots:
    plots: Plots = {"batch.jpg": partial(_draw_views, load_batch, dataset.classes)}
    if outputs:
        plots["neighbours.jpg"] = partial(_draw_neighbours, dataset, outputs)
    return plots


def _mistake_plots(data: DetectionDataset | ImageDataset, analyse: Callable[[], Mistakes]) -> Plots:
    compare = partial(draw_comparisons, data.val, data.classes)
    return {
        "predictions.jpg": lambda file: compare(analyse(), file, worst=False),
        "worst.jpg": lambda file: compare(analyse(), file, worst=True),
        "precision_recall.png": lambda file: draw_precision_recall(data.classes, analyse(), file),
        "confusion.png": lambda file: draw_confusion(data.classes, analyse(), file),
    }


def _draw_detection_batch(load_batch: LoadBatch, classes: list[str], file: Path) -> None:
    batch = {name: tensor[:_MAX_BATCH_IMAGES].cpu() for name, tensor in load_batch().items()}
    images = (255 * to_network_input(batch["images"], batch["colour_maps"])).byte()
    tiles = []
    for image, boxes, labels in zip(images, batch["boxes"], batch["labels"], strict=True):
        objects = zip(boxes.tolist(), labels.tolist(), strict=True)
        shown = [Label(classes[label], label, box) for box, label in objects if label != NO_OBJECT]
        tiles.append(draw_labels(Image.fromarray(image.permute(1, 2, 0).numpy()), shown, 360))
    save_grid(tiles, 4, file)


def _draw_views(load_batch: LoadBatch, classes: list[str], file: Path) -> None:
    """Draw (N, views, H, W, 3) images, with one column per image and one row per view."""
    batch = {name: tensor[:_MAX_BATCH_IMAGES].cpu() for name, tensor in load_batch().items()}
    labels, tiles = batch["labels"], []
    if labels.is_floating_point():  # A mixed image is named after its largest share.
        labels = labels.argmax(dim=1)
    for views in batch["images"].unbind(dim=1):
        for image, label in zip(views, labels.tolist(), strict=True):
            shown = [Label(classes[label], label)] if classes else []
            tiles.append(draw_labels(Image.fromarray(image.numpy()), shown, 160))
    save_grid(tiles, len(batch["images"]), file)


def _draw_neighbours(dataset: ImageDataset, outputs: list[Any], file: Path) -> None:
    """Draw one validation image per row, followed by its nearest neighbours in feature space."""
    features, _, _, is_train, indices = (torch.cat(x).cpu() for x in zip(*outputs, strict=True))
    (queries,) = torch.where(is_train == 0)
    tiles, captions, columns = [], [], min(1 + _NEIGHBOURS, len(features))
    for query in queries[:: max(1, len(queries) // _QUERIES)][:_QUERIES]:
        similarities = features @ features[query]
        similarities[query] = 2  # This exceeds any cosine, so the query comes first.
        for row in similarities.topk(columns).indices:
            split = dataset.train if is_train[row] else dataset.val
            tiles.append(draw_sample(split, int(indices[row]), dataset.classes, 128))
            captions.append("query" if row == query else f"{similarities[row]:.2f}")
    save_grid(tiles, columns, file, captions)
