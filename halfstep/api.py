"""The Python API. `halfstep` exports it; see docs/extending.md."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from halfstep.config.arguments import parse_arguments
from halfstep.config.request import TrainRequest, read_fit_request, read_request
from halfstep.config.tools import UsesModel, read_tool_config
from halfstep.engine.checkpoint.run_files import read_summary
from halfstep.engine.contract import Model
from halfstep.engine.guest import as_guest, borrowed
from halfstep.errors import InputError, RunError, os_errors_explained
from halfstep.inference.loading import load_model
from halfstep.inference.prediction import predict_images
from halfstep.tasks.base import LoadedModel, Prediction
from halfstep.tasks.custom import CustomTask, SampleDataset
from halfstep.terminal import messages_on_console
from halfstep.training.run import RunResult, run_training
from halfstep.verification.results import Verification
from halfstep.verification.run import copy_of, run_verification

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
    """How a run ended."""

    run_dir: Path
    status: Literal["finished", "stopped"]
    step: int
    metrics: dict[str, float]  # of the latest evaluation


class Predictor:
    """A trained model with its preprocessing. Get one from `load`."""

    def __init__(self, trained: LoadedModel[Any]) -> None:
        self._loaded = trained

    @property
    def classes(self) -> list[str]:
        return self._loaded.classes

    def predict(
        self,
        images: Sequence[StrPath | Image.Image],
        *,
        min_score: float | None = None,
        batch_size: int = 8,
    ) -> list[list[Prediction]]:
        """For each file or Pillow image, its predictions, best first."""
        if isinstance(images, str | os.PathLike | Image.Image):
            raise InputError("predict takes a list of images. For one, write predict([image])[0].")
        named = {
            str(at): each if isinstance(each, Image.Image) else Path(each)
            for at, each in enumerate(images)
        }
        found = {}
        for name, predictions in predict_images(self._loaded, named, batch_size, min_score):
            if isinstance(predictions, InputError):
                raise predictions
            found[name] = predictions
        return [found[name] for name in named]


@os_errors_explained()
@as_guest()
def train(*overrides: str) -> Result:
    """Train as `halfstep train` does: `train("model=ssd", "precision=fp16")`."""
    with messages_on_console():
        return _result(run_training(read_request(parse_arguments(overrides))))


@as_guest()
def fit(model: Model, training: Any, validation: Any = None, *overrides: str) -> Result:
    """Train your own model, in place, on map-style datasets whose samples are dicts of tensors.

    `overrides` are `halfstep train`'s, less `model`, `data` and `devices`.
    """
    with messages_on_console():
        request, task = _read_fit_arguments(model, training, validation, overrides)
        with borrowed(model):
            return _result(run_training(request, task))


@as_guest()
def verify(model: Model, training: Any, validation: Any = None, *overrides: str) -> Verification:
    """Check, on copies of the model, that `fit` with these arguments keeps its guarantees."""
    with messages_on_console():
        request, task = _read_fit_arguments(model, training, validation, overrides)
        return run_verification(request, lambda: replace(task, model=copy_of(task.model)))


def _read_fit_arguments(
    model: Model, training: Any, validation: Any, overrides: Sequence[str]
) -> tuple[TrainRequest, CustomTask]:
    if not isinstance(model, Model) or isinstance(validation, str):
        raise InputError(
            "Call fit(a halfstep.Model, training data, validation data or None, 'key=value', ...)."
        )
    splits = {"train": training, "val": [] if validation is None else validation}
    return read_fit_request(parse_arguments(overrides)), CustomTask(model, SampleDataset(splits))


@os_errors_explained()
@as_guest()
def load(weights: StrPath, *overrides: str) -> Predictor:
    """Load what `halfstep predict weights=` would, with keys such as `"device=cpu"`."""
    typed = parse_arguments([f"weights={os.fspath(weights)}", *overrides])
    return Predictor(load_model(*read_tool_config(typed, UsesModel)))


def _result(run: RunResult) -> Result:
    summary: Mapping[str, Any] = read_summary(run.folder)
    if run.exit_status in (1, 2):
        raise RunError(summary.get("error", "The run's processes failed; their output says why."))
    return Result(run.folder, summary["status"], summary["step"], summary["metrics"])
