"""From the `data` keys to a dataset, and from its classes to a trained model's."""

import logging
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from halfstep.class_names import match_names
from halfstep.config.datasets import DataBase, DetectionData, ImageData
from halfstep.config.validation import with_values
from halfstep.data.class_choice import ClassChoice, DatasetT, with_images_per_class
from halfstep.data.dataset import NORMAL, DetectionDataset, ImageDataset, ImageSplit, Split
from halfstep.data.disk_cache import images_folder
from halfstep.data.readers.class_folders import read_class_folders
from halfstep.data.readers.detection import Source, read_detection
from halfstep.data.readers.downloads import read_standard_set
from halfstep.data.review import with_label_warnings, with_pixel_range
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
        generated = generate_shapes(data.generated.train_images, data.generated.val_images)
        return with_pixel_range(_class_choice(data, to_train).apply(generated), data.pixel_range)
    has_images_at_root = data.annotations and data.root and Path(data.root).is_dir()
    source = Source(
        labels=labels,
        images=data.images or (data.root if has_images_at_root else None),
        format=data.format,
        names=data.names,
        **_options(data, to_train),
    )
    dataset = _class_choice(data, to_train).apply(read_detection(source, decode=decode))
    for name, role in (("train", "training"), ("val", "validation")):
        has_objects = name in dataset.splits and len(dataset.splits[name].all_objects.labels)
        if to_train and not has_objects:
            problem = f"{labels}: no {role} image has an object. Label more images."
            raise InputError("\n".join([problem, *dataset.notes]))
    return _reviewed(dataset, data)


def read_image_dataset(data: ImageData, *, to_train: bool, decode: bool = False) -> ImageDataset:
    dataset = _read_all_images(data, to_train, decode)
    if to_train and data.images_per_class:
        return with_images_per_class(dataset, data.images_per_class)
    return dataset


def _read_all_images(data: ImageData, to_train: bool, decode: bool) -> ImageDataset:
    if data.is_own:
        return read_own_dataset(data, has_boxes=False, to_train=to_train)
    choice = _class_choice(data, to_train)
    if data.kind != "images":
        dataset = read_standard_set(data.name, user_path(data.root or cache_folder()))
    elif root := with_absolute_paths(data).root:
        options = _options(data, to_train)
        return _reviewed(read_class_folders(root, choice=choice, decode=decode, **options), data)
    else:
        dataset = generate_textures(data.generated.train_images, data.generated.val_images)
    return with_pixel_range(choice.apply(dataset), data.pixel_range)


def _options(data: DataBase, to_train: bool) -> dict[str, Any]:
    """The fields of the readers' `Options`."""
    return {
        "val_fraction": data.val_fraction if to_train else None,
        "skip_bad": data.skip_bad,
        "encoding": data.encoding,
        "version": data.reader_version,
    }


def _class_choice(data: DataBase, to_train: bool) -> ClassChoice:
    return ClassChoice(data.rename or {}, data.classes or [], is_strict=to_train)


def _reviewed(dataset: DatasetT, data: DataBase) -> DatasetT:
    return with_label_warnings(with_pixel_range(dataset, data.pixel_range))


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
    size = f"{total_bytes / 2**20:,.0f} MiB"
    if data.cache == "disk":
        return f"kept in {images_folder()} ({size})"
    if data.cache:
        return f"kept in memory ({size})"
    return f"read at each use (data.cache=disk would decode them once, into {size})"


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
            "data.names, data.rename)."
        )
    if unknown := [name for at, name in enumerate(theirs) if at not in matches]:
        log.warning(f"Not scored, since the model does not know them: {', '.join(unknown)}.")
    renamed = {label: theirs[at] for at, label in matches.items()}
    labels = np.array([matches.get(at, -1) for at in range(len(theirs))], np.int64)
    return labels, [renamed.get(label, name) for label, name in enumerate(ours)]


def require_ground_truth(known: Split | ImageSplit, name: str) -> None:
    """Refuse to score a split that has nothing of the model's classes, whose score would be 0."""
    if isinstance(known, Split) and not (known.all_objects.kinds == NORMAL).any():
        raise InputError(
            f"The {name} split has no boxes to score the model on, among the classes that it "
            "knows. Name labelled data or another split=, or use `halfstep predict`."
        )
    if not (known.labels >= 0).any():
        raise InputError(f"The {name} split has no image of a class that the model knows.")
