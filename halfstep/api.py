"""The Python API. `halfstep` exports it; see docs/extending.md."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from halfstep.commands.families import prepare_workload
from halfstep.commands.fitting import prepare_own
from halfstep.commands.inference import Prediction, predict_images
from halfstep.commands.run import Ending
from halfstep.commands.train import carry_out
from halfstep.commands.trained import Trained, load_trained
from halfstep.config.arguments import parse_arguments
from halfstep.config.request import read_fit_request, read_request
from halfstep.config.section import chosen
from halfstep.config.tools import UsesModel, read_tool_config
from halfstep.engine.checkpoint.run_files import read_summary
from halfstep.engine.contract import Model
from halfstep.errors import InputError, RunError
from halfstep.terminal import messages_on_console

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

    def __init__(self, trained: Trained) -> None:
        self._trained = trained

    @property
    def classes(self) -> list[str]:
        return self._trained.classes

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
        for name, predictions in predict_images(self._trained, named, batch_size, min_score):
            if isinstance(predictions, InputError):
                raise predictions
            found[name] = predictions
        return [found[name] for name in named]


def train(*overrides: str) -> Result:
    """Train as `halfstep train` does: `train("model=ssd", "precision=fp16")`."""
    with messages_on_console():
        return _result(carry_out(read_request(parse_arguments(overrides)), prepare_workload))


def fit(model: Model, training: Any, validation: Any = None, *overrides: str) -> Result:
    """Train your own model, in place, on map-style datasets whose samples are dicts of tensors.

    `overrides` are `halfstep train`'s, less `model`, `data` and `devices`. Hydra is not involved.
    """
    if not isinstance(model, Model) or isinstance(validation, str):
        raise InputError(
            "Call fit(a halfstep.Model, training data, validation data or None, 'key=value', ...)."
        )
    with messages_on_console():
        request = read_fit_request(parse_arguments(overrides))
        return _result(carry_out(request, partial(prepare_own, model, training, validation)))


def load(weights: StrPath, *overrides: str) -> Predictor:
    """Load what `halfstep predict weights=` would, with keys such as `"device=cpu"`."""
    typed = parse_arguments([f"weights={os.fspath(weights)}", *overrides])
    return Predictor(load_trained(*read_tool_config(typed, UsesModel)))


def _result(ending: Ending) -> Result:
    summary: Mapping[str, Any] = read_summary(chosen(ending.folder))
    if ending.status in (1, 2):
        raise RunError(summary.get("error", "The run's processes failed; their output says why."))
    return Result(chosen(ending.folder), summary["status"], summary["step"], summary["metrics"])
