"""All that differs between kinds of problem, and the table that finds a run's task. Internal."""

from typing import Any, cast

from halfstep.config.datasets import BUILT_IN_DATA, with_boxes
from halfstep.config.models import FIT_MODEL, OwnSettings
from halfstep.config.schema import TrainConfig
from halfstep.config.validation import with_values
from halfstep.engine.contract import Model
from halfstep.models.detector import Detector
from halfstep.tasks.base import Task
from halfstep.tasks.classification import ClassificationTask
from halfstep.tasks.custom import CustomTask, OwnModelTask
from halfstep.tasks.detection import DETECTORS, DetectionTask
from halfstep.tasks.moco import MocoTask
from halfstep.tasks.user_model import kind_of_model

# Keyed by `model.name`.
TASKS: dict[str, Task[Any, Any]] = {
    **dict.fromkeys(DETECTORS, DetectionTask()),
    "classifier": ClassificationTask(),
    "moco": MocoTask(),
    FIT_MODEL: CustomTask(),
}


def task_for(config: TrainConfig) -> Task[Any, Any]:
    """A user's own model is not in the table, so its class and its kind of data decide."""
    if config.model.name in TASKS:
        return TASKS[config.model.name]
    kind = kind_of_model(cast(OwnSettings, config.model))
    if kind is Model:
        return OwnModelTask()
    return exported_task(config)


def exported_task(config: TrainConfig) -> Task[Any, Any]:
    """The task of a model that could be exported to ONNX, found without importing a user's code."""
    if config.model.name in TASKS:
        return TASKS[config.model.name]
    return DetectionTask() if config.data.kind == "detection" else ClassificationTask()


def with_suitable_data(config: TrainConfig) -> TrainConfig:
    """A user's own data file need not say that it has boxes, if their own model is a `Detector`."""
    data, model = config.data, config.model
    if data.name in BUILT_IN_DATA or model.name in TASKS:
        return config
    if kind_of_model(cast(OwnSettings, model)) is not Detector:
        return config
    keys = data.model_dump(mode="json", exclude_defaults=True)
    return with_values(config, {"data": with_boxes(keys)})
