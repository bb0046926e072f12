"""Building a model that halfstep does not ship, from the `_target_` that its user gave."""

import inspect
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import nn

from halfstep.config.models import OwnSettings
from halfstep.config.targets import instantiate, locate, missing_targets_error
from halfstep.engine.contract import Model
from halfstep.errors import InputError
from halfstep.models.classifier.base import ImageClassifier
from halfstep.models.detector import Detector

M = TypeVar("M", bound=Model)


def kind_of_model(settings: OwnSettings) -> type[Model] | None:
    """Which base class the `_target_` gives. None for a function that takes `classes`."""
    target = _target(settings)
    if not isinstance(target, type):
        return None if _takes_classes(target, Detector) else Model  # type: ignore[type-abstract]
    return next((kind for kind in (Detector, ImageClassifier) if issubclass(target, kind)), Model)


def build_user_model(settings: OwnSettings, classes: Sequence[str], kind: type[M]) -> M:
    is_given = "classes" in (settings.model_extra or {})
    wants_classes = not is_given and _takes_classes(_target(settings), kind)
    model = instantiate("model", settings, **{"classes": list(classes)} if wants_classes else {})
    if not isinstance(model, kind):
        raise InputError(
            f"model._target_={settings.target}: must give a halfstep.{kind.__name__} for this kind "
            f"of data, not a {type(model).__name__}."
        )
    check_layers(model)
    return model


def check_layers(model: nn.Module) -> None:
    """Refuse layers that would otherwise fail deep inside an update."""
    for name, layer in model.named_modules():
        if any(map(nn.parameter.is_lazy, layer.parameters(recurse=False))):
            raise InputError(
                f"The layer '{name}' is lazy, and has no weights yet. Give it its sizes, or call "
                "the model once on a batch."
            )
        is_embedding = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        if is_embedding and layer.sparse and layer.weight.requires_grad:
            raise InputError(f"The layer '{name}' has sparse gradients. Give it sparse=False.")


def _target(settings: OwnSettings) -> Any:
    if settings.target is None:
        raise missing_targets_error(["model._target_"], {"model": settings.name})
    return locate("model", settings.target)


def _takes_classes(target: Any, kind: type[Model]) -> bool:
    """A plain `Model` has to name the argument. Others may also pass it on in `**kwargs`."""
    parameters = inspect.signature(target).parameters if callable(target) else {}
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return "classes" in parameters or (takes_any and kind is not Model)
