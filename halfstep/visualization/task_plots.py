"""Each task's own plots. A plot's work is deferred, so a failure loses only it."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from halfstep.data.batches import NO_OBJECT
from halfstep.data.colour import to_network_input
from halfstep.data.dataset import ImageSplit, Split
from halfstep.engine.contract import Batch
from halfstep.visualization.dataset_pictures import draw_sample
from halfstep.visualization.drawing import Label, draw_labels, save_grid
from halfstep.visualization.mistakes import Mistakes
from halfstep.visualization.results import draw_comparisons, draw_confusion, draw_precision_recall
from halfstep.visualization.scores import Writers

LoadBatch = Callable[[], Batch]  # Returns one augmented training batch.

_MAX_BATCH_IMAGES = 8
_QUERIES, _NEIGHBOURS = 6, 7


def mistake_plots(
    split: Split | ImageSplit, classes: list[str], find_mistakes: Callable[[], Mistakes]
) -> Writers:
    mistakes, compare = cache(find_mistakes), partial(draw_comparisons, split, classes)
    return {
        "predictions.jpg": lambda file: compare(mistakes(), file, worst=False),
        "worst.jpg": lambda file: compare(mistakes(), file, worst=True),
        "precision_recall.png": lambda file: draw_precision_recall(classes, mistakes(), file),
        "confusion.png": lambda file: draw_confusion(classes, mistakes(), file),
    }


def draw_detection_batch(load_batch: LoadBatch, classes: list[str], file: Path) -> None:
    batch = {name: tensor[:_MAX_BATCH_IMAGES].cpu() for name, tensor in load_batch().items()}
    images = (255 * to_network_input(batch["images"], batch["colour_maps"])).byte()
    tiles = []
    for image, boxes, labels in zip(images, batch["boxes"], batch["labels"], strict=True):
        objects = zip(boxes.tolist(), labels.tolist(), strict=True)
        shown = [Label(classes[label], label, box) for box, label in objects if label != NO_OBJECT]
        tiles.append(draw_labels(Image.fromarray(image.permute(1, 2, 0).numpy()), shown, 360))
    save_grid(tiles, 4, file)


def draw_views(load_batch: LoadBatch, classes: list[str], file: Path) -> None:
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


def draw_neighbours(
    splits: tuple[ImageSplit, ImageSplit], classes: list[str], outputs: list[Any], file: Path
) -> None:
    """Draw one validation image per row, followed by its nearest neighbours in feature space."""
    features, _, _, is_train, indices = (torch.cat(x).cpu() for x in zip(*outputs, strict=True))
    (queries,) = torch.where(is_train == 0)
    tiles, captions, columns = [], [], min(1 + _NEIGHBOURS, len(features))
    for query in queries[:: max(1, len(queries) // _QUERIES)][:_QUERIES]:
        similarities = features @ features[query]
        similarities[query] = 2  # This exceeds any cosine, so the query comes first.
        for row in similarities.topk(columns).indices:
            split = splits[int(is_train[row])]
            tiles.append(draw_sample(split, int(indices[row]), classes, 128))
            captions.append("query" if row == query else f"{similarities[row]:.2f}")
    save_grid(tiles, columns, file, captions)
