"""`halfstep predict`: run a trained detector on image files."""

import glob
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from halfstep.commands.detection import build_detector
from halfstep.commands.drawing import draw_predictions
from halfstep.config.predict import PredictConfig
from halfstep.config.resume import read_saved_config
from halfstep.data.batches import InferenceBatches
from halfstep.data.canvas import Canvas
from halfstep.data.dataset import ImageFiles
from halfstep.data.fitted_images import FittedImages
from halfstep.data.image_files import is_image, read_image, read_size, walk_files
from halfstep.engine.device import choose_device, place, set_up
from halfstep.engine.precision import Precision, choose_precision
from halfstep.engine.run_folder import make_output_folder
from halfstep.engine.weight_sources import read_weights
from halfstep.errors import InputError, RunError, bulleted, first_line
from halfstep.files import write_text
from halfstep.models.detector import Detections, Detector

log = logging.getLogger(__name__)

_DRAWN_FOLDER = "drawn"


def predict(config: PredictConfig) -> int:
    """Returns the exit status. Unreadable images are named after the others' results are saved."""
    images = _find_images(config)
    weights = read_weights(config.weights)
    if weights.checkpoint is None:
        raise InputError(
            f"weights={config.weights}: holds tensors alone, with no model or class names. Name a "
            "halfstep run or checkpoint."
        )
    device = choose_device(config.device)
    set_up(device, deterministic=False)
    precision = Precision(choose_precision(config.precision, device), device)
    facts = weights.checkpoint["data"]
    model = build_detector(read_saved_config(weights.checkpoint["config"]).model, facts["classes"])
    model.load_state_dict(weights.tensors)
    place(model.eval(), device)

    folder = make_output_folder(config.run_dir, "predict")
    log.info(f"Predicting on {len(images):,} images with {weights.origin}, in {precision.name}.")
    predictions: list[dict[str, Any]] = []
    problems: list[str] = []
    batches = _batches(images, Canvas(**facts["canvas"]), config.batch_size, problems)
    try:
        for names, batch in batches:
            with torch.no_grad(), precision.autocast():
                found = model.predict(
                    {key: batch[key].to(device) for key in batch}, config.min_score
                )
            for name, detections in zip(names, found, strict=True):
                rows = _rows(name, detections, model)
                predictions += rows
                if config.draw:
                    _draw(images[name], rows, model.classes, folder / _DRAWN_FOLDER / name)
        lines = ",".join(f"\n  {json.dumps(row, ensure_ascii=False)}" for row in predictions)
        write_text(folder / "predictions.json", f"[{lines}\n]\n")
    except OSError as error:
        raise RunError(
            f"Cannot write to {folder} ({first_line(error)}). Choose another run_dir."
        ) from None

    log.info(
        f"Wrote {len(predictions):,} predictions that score at least {config.min_score:g} to "
        f"{folder / 'predictions.json'}"
        + f", and pictures to {folder / _DRAWN_FOLDER}"
        * config.draw
    )
    if problems:
        raise InputError(f"These images have no predictions:\n{bulleted(problems)}")
    return 0


def _find_images(config: PredictConfig) -> dict[str, Path]:
    """By their names below the folder that holds them all."""
    source = Path(config.source).expanduser()
    if source.is_file():
        base, files = source.parent, [source]
    elif source.is_dir():
        base, files = source, [file for file in walk_files(source) if is_image(file)]
    else:
        matches = (Path(match).absolute() for match in glob.glob(str(source), recursive=True))  # noqa: PTH207
        files = sorted(Path(os.path.normpath(file)) for file in matches if is_image(file))
        base = Path(os.path.commonpath([file.parent for file in files] or [Path()]))
    if config.run_dir:  # Pictures drawn by an earlier call are neither input nor to be drawn over.
        drawn = (Path(config.run_dir).expanduser() / _DRAWN_FOLDER).resolve()
        files = [file for file in files if not file.resolve().is_relative_to(drawn)]
    if not files:
        found = "holds no images" if source.exists() else "does not exist, and matches no image"
        raise InputError(f"source={config.source}: {found}. Name an image, or a folder of them.")
    return {file.relative_to(base).as_posix(): file for file in files}


def _batches(
    images: dict[str, Path], canvas: Canvas, batch_size: int, problems: list[str]
) -> Iterator[tuple[list[str], dict[str, torch.Tensor]]]:
    """Batches as evaluation makes them, less the unreadable images, which go to `problems`."""
    names = list(images)
    for start in range(0, len(names), batch_size):
        singles = {}
        for name in names[start : start + batch_size]:
            try:
                sizes = np.array([read_size(images[name])])
                fitted = FittedImages(ImageFiles([images[name]]), sizes, canvas)
                singles[name] = InferenceBatches(fitted, 1)[0]
            except InputError as problem:
                problems.append(str(problem))
        if rows := list(singles.values()):
            yield list(singles), {key: torch.cat([row[key] for row in rows]) for key in rows[0]}


def _rows(name: str, detections: Detections, model: Detector) -> list[dict[str, Any]]:
    return [
        {
            "image": name,
            "label": model.classes[label],
            "score": score,
            "box": [round(x, 2) for x in box],
        }
        for box, score, label in zip(*(column.tolist() for column in detections), strict=True)
    ]


def _draw(source: Path, rows: list[dict[str, Any]], classes: list[str], target: Path) -> None:
    if target.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        target = target.with_name(f"{target.name}.jpg")
    target.parent.mkdir(parents=True, exist_ok=True)
    draw_predictions(read_image(source), rows, classes).save(target, quality=90)
