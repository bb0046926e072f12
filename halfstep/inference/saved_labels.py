"""Saving a detector's predictions, with copies of their images, as a dataset that trains as it is.

The copies keep the dataset whole when it is moved, or uploaded to a labelling tool.
"""

import io
import json
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile

import yaml
from PIL import Image

from halfstep.data.image_files import probe
from halfstep.data.readers.file_index import name_key
from halfstep.errors import InputError
from halfstep.files import write_text
from halfstep.inference.result_files import JsonRows, text_file
from halfstep.tasks.base import Prediction

AddImage = Callable[[str, Path | Image.Image, list[Prediction]], None]

_LABEL_FILES = {"coco": ["labels.json"], "yolo": ["labels", "data.yaml"]}
_FRAME_QUALITY = 95


@contextmanager
def saved_labels(
    kind: str, folder: Path, classes: list[str], names: Collection[str]
) -> Iterator[AddImage]:
    """Yield a function of an image's relative name, the image and its predictions."""
    for name in _LABEL_FILES[kind]:
        if (folder / name).exists():
            raise InputError(
                f"save_labels={kind}: {folder / name} exists, and may hold corrections. Choose "
                "another run_dir, or remove it."
            )
    if kind == "yolo":
        yield _yolo(folder, classes, names)
    else:
        with _coco(folder, classes) as add:
            yield add


@contextmanager
def _coco(folder: Path, classes: list[str]) -> Iterator[AddImage]:
    with (
        text_file(folder / "labels.json") as file,
        TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", dir=folder) as held_back,
    ):
        images, annotations = JsonRows(file), JsonRows(held_back)

        def add(name: str, image: Path | Image.Image, found: list[Prediction]) -> None:
            width, height = _copy(image, folder / "images" / name)
            images.add(
                {"id": images.count + 1, "file_name": name, "width": width, "height": height}
            )
            for label, score, box in found:
                x0, y0, x1, y1 = (round(corner, 2) for corner in box or ())
                across, down = round(x1 - x0, 2), round(y1 - y0, 2)
                annotations.add(
                    {"id": annotations.count + 1, "image_id": images.count}
                    | {"category_id": classes.index(label) + 1, "bbox": [x0, y0, across, down]}
                    | {"area": round(across * down, 2), "iscrowd": 0, "score": score}
                )

        categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
        listed = json.dumps(categories, ensure_ascii=False)
        file.write(f'{{"info": {{}},\n"categories": {listed},\n"images": [')
        yield add
        file.write('\n],\n"annotations": [')
        held_back.seek(0)
        shutil.copyfileobj(held_back, file)
        file.write("\n]}\n")


def _yolo(folder: Path, classes: list[str], names: Collection[str]) -> AddImage:
    (folder / "labels").mkdir()
    # Labelling tools read the first, and trainers the second. One split means: hold some out.
    write_text(folder / "labels" / "classes.txt", "".join(f"{name}\n" for name in classes))
    descriptor = {"train": "images", "val": "images", "names": dict(enumerate(classes))}
    write_text(folder / "data.yaml", yaml.safe_dump(descriptor, allow_unicode=True))
    claims = Counter(name_key(_label_file(name)) for name in ["classes.txt", *names])

    def add(name: str, image: Path | Image.Image, found: list[Prediction]) -> None:
        if claims[name_key(_label_file(name))] > 1:  # as a.jpg and a.png would both have a.txt
            path = PurePosixPath(name)
            name = str(path.with_stem(f"{path.stem}_{path.suffix[1:]}"))
        width, height = _copy(image, folder / "images" / name)
        lines = []
        for label, _, box in found:
            x0, y0, x1, y1 = (x / y for x, y in zip(box or (), 2 * (width, height), strict=True))
            numbers = (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0
            lines.append(f"{classes.index(label)} {' '.join(f'{each:.6f}' for each in numbers)}\n")
        target = folder / "labels" / _label_file(name)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text("".join(lines))

    return add


def _label_file(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(".txt"))


def _copy(image: Path | Image.Image, target: Path) -> tuple[int, int]:
    """Copy a file, or save a video's frame. Return its upright size."""
    if isinstance(image, Path):
        content, size = image.read_bytes(), tuple(probe(image).size)
    else:
        image.save(encoded := io.BytesIO(), "JPEG", quality=_FRAME_QUALITY)
        content, size = encoded.getvalue(), image.size
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
    elif target.read_bytes() != content:
        raise InputError(f"save_labels: {target} is another image. Choose another run_dir.")
    return size[0], size[1]
