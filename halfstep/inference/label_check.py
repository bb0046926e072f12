"""Running a model over every split of a dataset, to rank the labels that look wrong."""

import logging
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from halfstep.config.tools import CheckConfig
from halfstep.data.dataset import SplitDataset
from halfstep.data.loader import load_batches
from halfstep.data.subsets import gather, without_repeats
from halfstep.engine.evaluation import collect_outputs
from halfstep.engine.finite import NonFiniteOutputError
from halfstep.inference.prediction import non_finite_model
from halfstep.models.label_issues import LabelIssue
from halfstep.tasks.base import LoadedModel
from halfstep.visualization.label_issues import IssueList

log = logging.getLogger(__name__)

_LIKELY = 0.5  # The list's long tail is mostly the model's own mistakes, so it is not counted.


def check_labels(
    loaded: LoadedModel[Any], dataset: SplitDataset[Any], config: CheckConfig, folder: Path
) -> tuple[dict[str, Any], list[str]]:
    """Print and write the ranking. Return its summary, and the names of the files written."""
    labelled = {name: split for name, split in dataset.splits.items() if len(split.labels)}
    for name in dataset.splits.keys() - labelled.keys():
        log.warning(f"The {name} split is left out of the ranking, since it has no labels at all.")
    parts = without_repeats(list(labelled.values()))
    split_names = [name for name, (_, taken) in zip(labelled, parts, strict=True) for _ in taken]
    joined = gather(*parts)
    issues = _find(loaded, replace(dataset, splits=dataset.splits | {"all": joined}), config)

    listing = IssueList(issues, joined, split_names, dataset.classes)
    log.info(listing.describe())
    counts = {name: Counter[str]() for name in labelled}
    for issue in issues:
        if issue.score >= _LIKELY:
            counts[split_names[issue.image]][issue.kind] += 1
    summary = {"weights": loaded.weights.origin, "images": len(joined), "listed": len(issues)}
    return summary | {"likely": counts}, listing.write(folder, config.top)


def _find(
    loaded: LoadedModel[Any], dataset: SplitDataset[Any], config: CheckConfig
) -> list[LabelIssue]:
    data = loaded.task.evaluation_data(loaded, dataset, "all", config.batch_size)
    log.info(f"Comparing the labels of {data.samples:,} images with {loaded.weights.origin}.")
    numbers, precision = range(len(data.batches)), loaded.precision
    stream = load_batches(data.batches, numbers, workers=config.workers, device=precision.device)
    with closing(stream):
        by_batch = collect_outputs(
            loaded.model, data.evaluator, enumerate(stream), precision, loaded.config.seed
        )
    outputs = [output for batch in by_batch.values() for output in batch]
    if any(isinstance(output, NonFiniteOutputError) for output in outputs):
        raise non_finite_model(loaded)
    return data.label_issues(outputs)
