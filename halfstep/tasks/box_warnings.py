"""Warning of boxes that a detector cannot learn or cannot report, as it is set up."""

import numpy as np
from numpy.typing import NDArray

from halfstep.data.dataset import CROWD, Split
from halfstep.data.fitted_images import FittedImages

_MIN_SIDE = 4  # pixels on the canvas


def box_sizes(split: Split, images: FittedImages) -> NDArray[np.float32]:
    """(K, 2): the widths and heights on the canvas of the boxes that are trained on."""
    boxes = split.all_objects.boxes
    scales = np.repeat(images.scales, np.diff(split.offsets), axis=0)
    sizes: NDArray[np.float32] = (boxes[:, 2:] - boxes[:, :2]) * scales
    is_learned = split.all_objects.kinds != CROWD
    return sizes[is_learned] if is_learned.any() else sizes


def size_warnings(splits: list[tuple[Split, FittedImages]], max_detections: int) -> list[str]:
    """`splits` pairs each split with its images, all on one canvas."""
    sides = np.concatenate([box_sizes(*pair).min(axis=1) for pair in splits])
    counts = np.concatenate([_objects_per_image(split) for split, _ in splits])
    canvas, warnings = splits[0][1].canvas, []
    if tiny := int((sides < _MIN_SIDE).sum()):
        warnings.append(
            f"{tiny:,} of {len(sides):,} boxes are less than {_MIN_SIDE} pixels across on the "
            f"{canvas.width}×{canvas.height} canvas, which is too small to detect. Raise "
            "image_size, or cut the images into tiles, as tile=N does in eval and predict."
        )
    if crowded := int((counts > max_detections).sum()):
        warnings.append(
            f"{crowded:,} of {len(counts):,} images hold more objects than model.max_detections="
            f"{max_detections}, so the rest can never be found, and AP is capped. The fullest "
            f"needs at least model.max_detections={counts.max()}"
        )
    return warnings


def _objects_per_image(split: Split) -> NDArray[np.int64]:
    so_far = np.concatenate([[0], np.cumsum(split.all_objects.kinds != CROWD)])
    return np.diff(so_far[split.offsets])
