"""`halfstep eval`: score any model on any dataset."""

import json
import logging
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from halfstep.class_names import match_names
from halfstep.commands.launch import launch
from halfstep.commands.reading import read_detection_data, read_image_data
from halfstep.commands.trained import Trained, load_trained
from halfstep.commands.whole_images import validation_views
from halfstep.commands.workload import CountedBatches
from halfstep.config.datasets import DetectionData, ImageData
from halfstep.config.section import chosen
from halfstep.config.tools import EvalConfig, ModelRequest
from halfstep.data.batches import ValidationBatches
from halfstep.data.dataset import Split
from halfstep.data.fitted_images import FittedImages
from halfstep.data.image_batches import StoredImages, stored_side
from halfstep.data.image_sets import ImageSplit
from halfstep.data.loader import load_batches
from halfstep.engine.checkpoint.run_files import make_report_folder
from halfstep.engine.contract import Evaluator
from halfstep.engine.device import own_device_name
from halfstep.engine.distributed.processes import is_launched, process_group
from halfstep.engine.evaluation import collect_outputs, in_lockstep, score_outputs
from halfstep.engine.logging.reporter import describe_evaluation
from halfstep.errors import InputError
from halfstep.files import write_text
from halfstep.models.average_precision import DetectionEvaluator
from halfstep.models.classifier.accuracy import AccuracyEvaluator
from halfstep.models.detector import Detector
from halfstep.models.moco import Moco
from halfstep.models.moco.monitor import FeatureMonitor

log = logging.getLogger(__name__)

T = TypeVar("T", Split, ImageSplit)
Prepared = tuple[CountedBatches, Evaluator[Any], int]  # and the number of images scored


def evaluate(config: EvalConfig, request: ModelRequest) -> int:
    if config.devices > 1 and not is_launched():
        arguments = [f"{key}={text}" for key, text in request.typed.items()]
        return launch(["eval", *arguments], config.devices, config.device)
    config.device = own_device_name(config.device)
    with process_group() as processes:
        trained = processes.run_on_all(lambda: load_trained(config, request))
        batches, evaluator, images = processes.run_on_all(
            lambda: _prepare(trained, config, request)
        )
        folder = processes.run_on_main(lambda: make_report_folder(config.run_dir, "eval"))
        precision = trained.precision
        log.info(f"Scoring {trained.weights.origin} on {images:,} images, in {precision.name}.")
        numbers = range(processes.rank, len(batches), processes.world_size)
        stream = load_batches(batches, numbers, workers=config.workers, device=precision.device)
        with closing(stream):
            numbered = in_lockstep(stream, len(batches), processes)
            own = collect_outputs(
                trained.model, evaluator, numbered, precision, trained.config.seed
            )
        evaluation, _ = score_outputs(own, evaluator, processes, precision.device)
    log.info(describe_evaluation(evaluation))
    summary = {
        "status": "finished",
        "images": images,
        "metrics": evaluation.metrics,
        "per_class": evaluation.per_class,
    }
    if processes.is_main:
        write_text(
            folder / "summary.json", json.dumps(summary, indent=2, ensure_ascii=False) + "\n"
        )
    log.info(f"Wrote {folder / 'summary.json'}")
    return 0


def _prepare(trained: Trained, config: EvalConfig, request: ModelRequest) -> Prepared:
    data = trained.config.data
    # A run's own data is split as the run split it; other data is taken as it is.
    is_own = (
        trained.weights.checkpoint and not {"data.root", "data.annotations"} & request.values.keys()
    )
    if not is_own and data.is_generated:
        raise InputError("data.root is needed: the dataset to score the model on.")
    if isinstance(data, DetectionData):
        return _for_detection(trained, data, config, bool(is_own))
    return _for_whole_images(trained, data, config, bool(is_own))


def _for_detection(
    trained: Trained, data: DetectionData, config: EvalConfig, is_own: bool
) -> Prepared:
    dataset = read_detection_data(data, to_train=is_own)
    split, (labels, names) = (
        _choose(dataset.splits, config.split, dataset.notes),
        _match(trained, dataset.classes),
    )
    objects = split.all_objects._replace(labels=labels[split.all_objects.labels])
    is_known = objects.labels >= 0
    offsets = np.concatenate([[0], np.cumsum(is_known)])[split.offsets]
    split = replace(split, all_objects=objects.select(is_known), offsets=offsets)
    assert isinstance(trained.model, Detector)
    batches = ValidationBatches(
        FittedImages(split.images, split.sizes, trained.canvas), config.batch_size, split
    )
    return batches, DetectionEvaluator(split, names, trained.model.max_detections), len(split)


def _for_whole_images(
    trained: Trained, data: ImageData, config: EvalConfig, is_own: bool
) -> Prepared:
    is_moco, size = isinstance(trained.model, Moco), chosen(trained.config.image_size)
    dataset = read_image_data(data, to_train=is_own or is_moco)  # Neighbours need two splits.
    split = _choose(dataset.splits, config.split, dataset.notes)
    side = stored_side(dataset.train.sizes, size)
    if is_moco:
        voters = StoredImages(dataset.train, side) if dataset.classes else None
        views = validation_views(
            StoredImages(split, side), voters, config.batch_size, trained.config
        )
        return views, FeatureMonitor(dataset.classes), len(split)
    labels, names = _match(trained, dataset.classes)
    split = replace(split, labels=labels[split.labels])
    views = validation_views(StoredImages(split, side), None, config.batch_size, trained.config)
    known = np.flatnonzero(split.labels >= 0).tolist()
    return (
        replace(views, sources=[(views.sources[0][0], known)]),
        AccuracyEvaluator(names),
        len(known),
    )


def _choose(splits: Mapping[str, T], name: str | None, notes: list[str]) -> T:
    for note in notes:
        log.warning(note)
    wanted = {"valid": "val", "validation": "val"}.get(name or "", name)
    if len(splits) == 1 and name is None:
        return next(iter(splits.values()))
    if (wanted or "val") not in splits:
        single = ", or leave split= out, since it has only one" * (len(splits) == 1)
        raise InputError(
            f"split={name or 'val'}: the dataset has none. Choose from {', '.join(splits)}{single}."
        )
    return splits[wanted or "val"]


def _match(trained: Trained, theirs: list[str]) -> tuple["np.typing.NDArray[np.int64]", list[str]]:
    """The model's label for each of the dataset's classes, or -1; and names for the model's."""
    ours = trained.classes
    matches = match_names(theirs, ours)
    if not trained.weights.is_named and len(ours) == len(theirs):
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
