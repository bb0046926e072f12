"""`halfstep predict`: run a trained model on image files."""

import glob
import io
import json
import logging
import os
from pathlib import Path

from halfstep.config.tools import ModelRequest, PredictConfig
from halfstep.data.image_files import IMAGE_SUFFIXES, read_image
from halfstep.data.readers.file_index import image_files
from halfstep.engine.checkpoint.run_files import make_output_folder
from halfstep.errors import InputError, RunError, bulleted, first_line, remedy_for
from halfstep.files import user_path, write_text
from halfstep.inference.loading import load_model
from halfstep.inference.prediction import predict_images
from halfstep.tasks.base import Prediction
from halfstep.visualization.drawing import Label, draw_labels

log = logging.getLogger(__name__)

_DRAWN_FOLDER = "drawn"


def predict(config: PredictConfig, request: ModelRequest) -> int:
    """Unreadable images are named after the others' results are saved."""
    files = _find_images(config)
    loaded = load_model(config, request)
    batches = predict_images(loaded, files, config.batch_size, config.min_score)
    folder = make_output_folder(config.run_dir, "predict")
    log.info(
        f"Predicting on {len(files):,} images with {loaded.weights.origin}, in "
        f"{loaded.precision.name}."
    )
    rows, problems = [], []
    try:
        for name, found in batches:
            if isinstance(found, InputError):
                problems.append(str(found))
                continue
            rows += [{"image": name, **each.as_json()} for each in found]
            if config.draw:
                _draw(files[name], found, loaded.classes, folder / _DRAWN_FOLDER / name)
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
        base, files = source.parent, [source]
    elif source.is_dir():
        base, files = source, [Path(file) for file in image_files(str(source))]
    else:
        matches = glob.glob(str(source.absolute()), recursive=True)  # noqa: PTH207
        files = sorted(Path(os.path.normpath(match)) for match in matches)
        files = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
        base = Path(os.path.commonpath([file.parent for file in files] or [Path()]))
    if config.run_dir:  # Leave out the pictures that an earlier call drew into this folder.
        drawn = (user_path(config.run_dir) / _DRAWN_FOLDER).resolve()
        files = [file for file in files if not file.resolve().is_relative_to(drawn)]
    if not files:
        found = "holds no images" if source.exists() else "does not exist, and matches no image"
        raise InputError(f"source={config.source}: {found}. Name an image, or a folder of them.")
    return {file.relative_to(base).as_posix(): file for file in files}


def _draw(source: Path, found: list[Prediction], classes: list[str], target: Path) -> None:
    if target.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        target = target.with_name(f"{target.name}.jpg")
    target.parent.mkdir(parents=True, exist_ok=True)
    labels = [Label(each.label, classes.index(each.label), each.box, each.score) for each in found]
    encoded = io.BytesIO()  # Given a file, Pillow would not notice a write that was cut short.
    kind = "PNG" if target.suffix.lower() == ".png" else "JPEG"
    draw_labels(read_image(source), labels).save(encoded, kind, quality=90)
    target.write_bytes(encoded.getvalue())
