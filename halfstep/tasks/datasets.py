"""From the `data` keys to a dataset, and from its classes to a trained model's."""

import logging
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from halfstep.class_names import match_names
from halfstep.config.datasets import DataBase, DetectionData, ImageData
from halfstep.config.validation import with_values
from halfstep.data.dataset import DetectionDataset, ImageDataset
from halfstep.data.readers.class_folders import read_class_folders
from halfstep.data.readers.detection import Source, read_detection
from halfstep.data.readers.downloads import read_standard_set
from halfstep.data.shapes import generate_shapes
from halfstep.data.textures import generate_textures
from halfstep.errors import InputError
from halfstep.files import cache_folder, user_path
from halfstep.tasks.base import LoadedModel
from halfstep.tasks.own_data import read_own_dataset

log = logging.getLogger(__name__)

DataT = TypeVar("DataT", bound=DetectionData | ImageData)

# By `data.kind`, the keys that name paths, and whether each must be a folder.
_PATH_KEYS = {
    "detection": {"root": False, "annotations": False, "names": False, "images": True},
    "images": {"root": True},
}
_ARCHIVES = (".zip", ".tar", ".gz", ".xz", ".tgz", ".7z", ".rar")


def read_detection_dataset(
    data: DetectionData, *, to_train: bool, decode: bool = False
) -> DetectionDataset:
    """`to_train` requires objects in the train and val splits. `decode` tries every image."""
    if data.is_own:
        return read_own_dataset(data, has_boxes=True, to_train=to_train)
    data = with_absolute_paths(data)
    if not (labels := data.annotations or data.root):
        return generate_shapes(data.generated.train_images, data.generated.val_images)
    has_images_at_root = data.annotations and data.root and Path(data.root).is_dir()
    source = Source(
        labels=labels,
        images=data.images or (data.root if has_images_at_root else None),
        format=data.format,
        names=data.names,
        val_fraction=data.val_fraction if to_train else None,
        skip_bad=data.skip_bad,
    )
    dataset = read_detection(source, decode=decode)
    for name, role in (("train", "training"), ("val", "validation")):
        has_objects = name in dataset.splits and len(dataset.splits[name].all_objects.labels)
        if to_train and not has_objects:
            problem = f"{labels}: no {role} image has an object. Label more images."
            raise InputError("\n".join([problem, *dataset.notes]))
    return dataset


def read_image_dataset(data: ImageData, *, to_train: bool, decode: bool = False) -> ImageDataset:
    if data.is_own:
        return read_own_dataset(data, has_boxes=False, to_train=to_train)
    if data.kind != "images":
        return read_standard_set(data.name, user_path(data.root or cache_folder()))
    if not (root := with_absolute_paths(data).root):
        return generate_textures(data.generated.train_images, data.generated.val_images)
    fraction = data.val_fraction if to_train else None
    return read_class_folders(root, fraction, skip_bad=data.skip_bad, decode=decode)


def with_absolute_paths(data: DataT) -> DataT:
    """Check the paths, and make them absolute so that a resume works from any working folder."""
    absolute = {}
    for key, must_be_folder in ({} if data.is_own else _PATH_KEYS.get(data.kind, {})).items():
        if not (text := getattr(data, key)):
            continue
        path = user_path(text)
        if not path.exists():
            raise InputError(f"data.{key}={text}: does not exist. Set data.{key} to where it is.")
        if path.suffix.lower() in _ARCHIVES and path.is_file():
            raise InputError(f"data.{key}={text}: is an archive. Unpack it, and name the folder.")
        if must_be_folder and not path.is_dir():
            raise InputError(f"data.{key}={text}: is a file. Name the images' folder.")
        # A link to a file is not followed, since the files that it mentions lie beside the link.
        absolute[key] = str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    return with_values(data, absolute)


def describe_storage(data: DataBase, total_bytes: int) -> str:
    if data.draws_samples:
        return "drawn anew at each use in training"
    return f"kept in memory ({total_bytes / 2**20:,.0f} MiB)" if data.cache else "read at each use"


def match_classes(
    loaded: LoadedModel[Any], theirs: list[str]
) -> tuple[NDArray[np.int64], list[str]]:
    """The model's label for each of their classes, or -1; and its classes in their spelling."""
    ours = loaded.classes
    matches = match_names(theirs, ours)
    if not loaded.weights.is_named and len(ours) == len(theirs):
        log.warning(
            "The weights name no classes, so they are taken in the dataset's order. "
            "model.names=FILE names them."
        )
        matches = {at: at for at in range(len(ours))}
    if not matches:
        raise InputError(
            f"The model and the dataset share no class name. The model has {', '.join(ours[:5])}; "
            f"the dataset has {', '.join(theirs[:5]) or 'none'}. Rename one side's (model.names, "
            "data.names)."
        )
    if unknown := [name for at, name in enumerate(theirs) if at not in matches]:
        log.warning(f"Not scored, since the model does not know them: {', '.join(unknown)}.")
    renamed = {label: theirs[at] for at, label in matches.items()}
    labels = np.array([matches.get(at, -1) for at in range(len(theirs))], np.int64)
    return labels, [renamed.get(label, name) for label, name in enumerate(ours)]
