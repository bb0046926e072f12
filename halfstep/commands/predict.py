"""`halfstep predict`: run a trained model on image files."""

import glob
import io
import json
import logging
import os
from pathlib import Path
from typing import Any

from halfstep.config.tools import ModelRequest, PredictConfig
from halfstep.data.image_files import is_image, read_image
from halfstep.data.readers.file_index import split_path, walk
from halfstep.data.readers.ledger import Ledger
from halfstep.engine.checkpoint.run_files import make_output_folder
from halfstep.errors import InputError, RunError, bulleted, first_line, remedy_for
from halfstep.files import user_path, write_text
from halfstep.inference.loading import load_model
from halfstep.inference.prediction import predict_images, resolve_min_score
from halfstep.inference.review import review_images
from halfstep.tasks.base import LoadedModel, Prediction
from halfstep.visualization.drawing import Label, draw_labels

log = logging.getLogger(__name__)

_DRAWN_FOLDER = "drawn"


def predict(config: PredictConfig, request: ModelRequest) -> int:
    """Unreadable images are named after the others' results are saved."""
    files = _find_images(config)
    loaded = review_images(load_model(config, request), files)
    min_score = resolve_min_score(loaded, config.min_score)
    batches = predict_images(loaded, files, config.batch_size, min_score)
    folder = make_output_folder(config.run_dir, "predict")
    log.info(
        f"Predicting on {len(files):,} images with {loaded.weights.origin}, in "
        f"{loaded.precision.name}."
    )
    if config.min_score == "best":
        log.info(f"min_score=best is {min_score}, which had the best F1 in validation.")
    rows, problems = [], []
    try:
        for name, found in batches:
            if isinstance(found, InputError):
                problems.append(str(found))
                continue
            rows += [{"image": name, **each.as_json()} for each in found]
            if config.draw:
                _draw(files[name], found, loaded, folder / _DRAWN_FOLDER / name)
        lines = ",".join(f"\n  {json.dumps(row, ensure_ascii=False)}" for row in rows)
        write_text(folder / "predictions.json", f"[{lines}\n]\n")
    except OSError as error:
        raise RunError(
            f"Cannot write to {folder} ({first_line(error)}). {remedy_for(error, folder)}"
        ) from None

    pictures = f", and pictures to {folder / _DRAWN_FOLDER}" if config.draw else ""
    log.info(f"Wrote {len(rows):,} predictions to {folder / 'predictions.json'}{pictures}")
    if problems:
        raise InputError(f"These images have no predictions:\n{bulleted(problems)}")
    return 0


def _find_images(config: PredictConfig) -> dict[str, Path]:
    """The image files, keyed by their paths relative to the folder that holds them all."""
    source = user_path(config.source)
    if source.is_file():
        found = [str(source)]
    else:
        found = [each.path for each in walk(str(source))] if source.is_dir() else _matches(source)
    if config.run_dir:  # Leave out the pictures that an earlier call drew into this folder.
        drawn = (user_path(config.run_dir) / _DRAWN_FOLDER).resolve()
        found = [file for file in found if not Path(os.path.realpath(file)).is_relative_to(drawn)]
    images = found if source.is_file() else [f for f in found if is_image(f, split_path(f)[2])]
    ledger = Ledger(used=set(images))
    ledger.close(found, [], [])
    if not images:
        lack = "holds no images" if source.exists() else "does not exist, and matches no image"
        problem = f"source={config.source}: {lack}. Name an image, or a folder of them."
        raise InputError("\n".join([problem, *ledger.notes]))
    for note in ledger.notes:
        log.warning(note)
    files = list(map(Path, images))
    base = source if source.is_dir() else os.path.commonpath([file.parent for file in files])
    return {file.relative_to(base).as_posix(): file for file in files}


def _matches(pattern: Path) -> list[str]:
    """Find a pattern's files. Brackets are common in names, so they are first taken as written."""
    pattern = pattern.absolute()
    folder = next(each for each in pattern.parents if os.path.isdir(each))  # noqa: PTH112
    rest = str(pattern.relative_to(folder))
    for reading in (rest.replace("[", "[[]"), rest):
        matches = glob.glob(reading, root_dir=folder, recursive=True)  # noqa: PTH207
        paths = sorted(Path(os.path.normpath(folder / match)) for match in matches)
        if files := [str(path) for path in paths if not path.is_dir()]:
            return files
    return []


def _draw(source: Path, found: list[Prediction], loaded: LoadedModel[Any], target: Path) -> None:
    if target.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        target = target.with_name(f"{target.name}.jpg")
    target.parent.mkdir(parents=True, exist_ok=True)
    classes, pixel_range = loaded.classes, loaded.config.data.pixel_range
    labels = [Label(each.label, classes.index(each.label), each.box, each.score) for each in found]
    encoded = io.BytesIO()  # Given a file, Pillow would not notice a write that was cut short.
    kind = "PNG" if target.suffix.lower() == ".png" else "JPEG"
    draw_labels(read_image(source, None, pixel_range), labels).save(encoded, kind, quality=90)
    target.write_bytes(encoded.getvalue())
