"""All that differs between kinds of problem, and the table that finds a run's task. Internal."""

from typing import Any

from halfstep.config.models import FIT_MODEL
from halfstep.config.schema import TrainConfig
from halfstep.tasks.base import Task
from halfstep.tasks.classification import ClassificationTask
from halfstep.tasks.custom import CustomTask
from halfstep.tasks.detection import DETECTORS, DetectionTask
from halfstep.tasks.moco import MocoTask

# Keyed by `model.name`.
TASKS: dict[str, Task[Any, Any]] = {
    **dict.fromkeys(DETECTORS, DetectionTask()),
    "classifier": ClassificationTask(),
    "moco": MocoTask(),
    FIT_MODEL: CustomTask(),
}


def task_for(config: TrainConfig) -> Task[Any, Any]:
    """A user's own model is not in the table, so its kind of data decides."""
    by_data = DetectionTask() if config.data.name == "detection" else ClassificationTask()
    return TASKS.get(config.model.name, by_data)
