"""From the `data` keys to a dataset."""

from pathlib import Path

from halfstep.config.datasets import DetectionData, ImageData
from halfstep.config.section import chosen
from halfstep.data.dataset import DetectionDataset
from halfstep.data.image_sets import ImageDataset
from halfstep.data.readers.class_folders import read_class_folders
from halfstep.data.readers.detection import Source, read_detection
from halfstep.data.readers.downloads import read_standard_set
from halfstep.data.shapes import generate_shapes
from halfstep.data.textures import generate_textures
from halfstep.errors import InputError
from halfstep.files import cache_folder


def read_detection_data(
    data: DetectionData, *, to_train: bool, decode: bool = False
) -> DetectionDataset:
    """`to_train` makes sure of a training and a validation split, each with objects."""
    _make_absolute(data, files=("root", "annotations", "names"), folders=("images",))
    if data.is_generated:
        return generate_shapes(data.generated.train_images, data.generated.val_images)
    is_root_a_folder = data.annotations and data.root and Path(data.root).is_dir()
    source = Source(
        labels=chosen(data.annotations or data.root),
        images=data.images or (data.root if is_root_a_folder else None),
        format=data.format,
        names=data.names,
        val_fraction=data.val_fraction if to_train else None,
        skip_bad=data.skip_bad,
    )
    dataset = read_detection(source, decode=decode)
    for name, role in {"train": "training", "val": "validation"}.items() if to_train else ():
        if name not in dataset.splits or not len(dataset.splits[name].all_objects.labels):
            raise InputError(
                "\n".join(
                    [
                        f"{source.labels}: no {role} image has an object. Label more images.",
                        *dataset.notes,
                    ]
                )
            )
    return dataset


def read_image_data(data: ImageData, *, to_train: bool, decode: bool = False) -> ImageDataset:
    if data.is_generated:
        return generate_textures(data.generated.train_images, data.generated.val_images)
    if data.name != "images":
        return read_standard_set(data.name, Path(data.root or cache_folder()).expanduser())
    _make_absolute(data, files=(), folders=("root",))
    fraction = data.val_fraction if to_train else None
    return read_class_folders(chosen(data.root), fraction, skip_bad=data.skip_bad, decode=decode)


def _make_absolute(
    data: DetectionData | ImageData, files: tuple[str, ...], folders: tuple[str, ...]
) -> None:
    """So that a resume works from any working folder. Keys in `files` may name folders too."""
    for key in (*files, *folders):
        if text := getattr(data, key):
            path = Path(text).expanduser()
            if not path.exists():
                raise InputError(
                    f"data.{key}={text}: does not exist. Set data.{key} to where it is."
                )
            if (
                path.suffix.lower() in (".zip", ".tar", ".gz", ".xz", ".tgz", ".7z", ".rar")
                and path.is_file()
            ):
                raise InputError(
                    f"data.{key}={text}: is an archive. Unpack it, and name the folder."
                )
            if key in folders and not path.is_dir():
                raise InputError(f"data.{key}={text}: is a file. Name the images' folder.")
            # A linked file's neighbours are those of the link.
            setattr(
                data,
                key,
                str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name),
            )
