"""`halfstep eval`: score any model on any dataset."""

import logging
from contextlib import closing
from typing import Any

from halfstep.config.tools import EvalConfig, ModelRequest
from halfstep.config.validation import with_values
from halfstep.data.loader import load_batches
from halfstep.engine.checkpoint.run_files import make_report_folder
from halfstep.engine.device import own_device_name
from halfstep.engine.distributed.processes import is_launched, process_group
from halfstep.engine.evaluation import collect_outputs, in_lockstep, is_scored, score_outputs
from halfstep.engine.logging.reporter import describe_evaluation
from halfstep.errors import InputError
from halfstep.files import write_json
from halfstep.inference.loading import load_model
from halfstep.inference.prediction import non_finite_model
from halfstep.tasks.base import Dataset, EvaluationData, LoadedModel
from halfstep.training.launch import launch

log = logging.getLogger(__name__)

_SPLIT_ALIASES = {"valid": "val", "validation": "val"}


def evaluate(config: EvalConfig, request: ModelRequest) -> int:
    if config.devices > 1 and not is_launched():
        arguments = [f"{key}={text}" for key, text in request.typed.items()]
        return launch(["eval", *arguments], config.devices, config.device)
    config = with_values(config, {"device": own_device_name(config.device)})
    with process_group() as processes:
        loaded = processes.run_on_all(lambda: load_model(config, request))
        batches, evaluator, images = processes.run_on_all(lambda: _prepare(loaded, config, request))
        folder = processes.run_on_main(lambda: make_report_folder(config.run_dir, "eval"))
        precision = loaded.precision
        log.info(f"Scoring {loaded.weights.origin} on {images:,} images, in {precision.name}.")
        numbers = range(processes.rank, len(batches), processes.world_size)
        stream = load_batches(batches, numbers, workers=config.workers, device=precision.device)
        with closing(stream):
            numbered = in_lockstep(stream, len(batches), processes)
            own = collect_outputs(loaded.model, evaluator, numbered, precision, loaded.config.seed)
        evaluation, _ = score_outputs(own, evaluator, processes, precision.device)
        if not is_scored(evaluation):
            error = non_finite_model(loaded)
            error.is_shown = processes.is_main
            raise error
    log.info(describe_evaluation(evaluation))
    if processes.is_main:
        scores = {"metrics": evaluation.metrics, "per_class": evaluation.per_class}
        write_json(folder / "summary.json", {"status": "finished", "images": images, **scores})
    log.info(f"Wrote {folder / 'summary.json'}")
    return 0


def _prepare(loaded: LoadedModel[Any], config: EvalConfig, request: ModelRequest) -> EvaluationData:
    # A run's own data is split as the run split it. Other data is taken as it is.
    names_other_data = {"data.root", "data.annotations"} & request.values.keys()
    has_only_val = loaded.config.data.is_own and not loaded.config.data.train
    is_own = bool(loaded.weights.checkpoint) and not (names_other_data or has_only_val)
    if not is_own and loaded.config.data.is_generated:
        raise InputError("data.root is needed: the dataset to score the model on.")
    task = loaded.task
    to_train = is_own or task.evaluates_with_training_split
    dataset = task.read_dataset(loaded.config, to_train=to_train)
    for note in dataset.notes:
        log.warning(note)
    return task.evaluation_data(loaded, dataset, _split(dataset, config.split), config.batch_size)


def _split(dataset: Dataset, name: str | None) -> str:
    splits = list(dataset.splits)
    if len(splits) == 1 and name is None:
        return splits[0]
    name = name or "val"
    if (wanted := _SPLIT_ALIASES.get(name, name)) not in splits:
        single = ", or leave split= out, since it has only one" if len(splits) == 1 else ""
        raise InputError(
            f"split={name}: the dataset has none. Choose from {', '.join(splits)}{single}."
        )
    return wanted
