"""Building a model that halfstep does not ship, from the `_target_` that its user gave."""

from collections.abc import Sequence
from typing import TypeVar

from halfstep.config.models import OwnSettings
from halfstep.config.targets import instantiate
from halfstep.engine.contract import Model
from halfstep.errors import InputError

M = TypeVar("M", bound=Model)


def build_user_model(settings: OwnSettings, classes: Sequence[str], kind: type[M]) -> M:
    has_own_classes = "classes" in (settings.model_extra or {})
    model = instantiate("model", settings, **{} if has_own_classes else {"classes": list(classes)})
    if not isinstance(model, kind):
        raise InputError(
            f"model._target_={settings.target}: must give a halfstep.{kind.__name__} for this kind "
            "of data."
        )
    return model
