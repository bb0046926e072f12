"""Building a model that halfstep does not ship, from the `_target_` that its user gave."""

import inspect
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import TypeVar

from halfstep.config.models import OwnSettings
from halfstep.engine.contract import Model
from halfstep.errors import InputError, first_line

M = TypeVar("M", bound=Model)


def build_user_model(settings: OwnSettings, classes: Sequence[str], kind: type[M]) -> M:
    if settings.target is None:
        raise InputError(
            f"The model '{settings.name}' is not built in, and a checkpoint never says which code "
            f"to run. Give model={settings.name} again, from the folder that holds its conf/."
        )
    _allow_imports_from_working_folder(settings.target)
    try:
        target = resolve_name(settings.target)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"model._target_={settings.target}: cannot be imported ({first_line(error)}). Run from "
            "the folder that holds it."
        ) from None
    arguments = {"classes": list(classes), **(settings.model_extra or {})}
    try:
        inspect.signature(target).bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"model._target_={settings.target}: cannot take {', '.join(arguments)} ({error})."
        ) from None
    model = target(**arguments)
    if not isinstance(model, kind):
        raise InputError(
            f"model._target_={settings.target}: must give a halfstep.{kind.__name__} for this kind "
            "of data."
        )
    return model


def _allow_imports_from_working_folder(target: str) -> None:
    """A console script lacks the working folder in `sys.path`, unlike `python train.py`."""
    here = str(Path.cwd())
    if here not in sys.path:
        sys.path.insert(0, here)
    module = target.rpartition(".")[0]
    top = module.partition(".")[0]
    is_here = top != module and Path(f"{module.replace('.', '/')}.py").is_file()
    # An installed package of the same name would win over a folder that has no `__init__.py`.
    is_namespace = is_here and top not in sys.modules and not Path(top, "__init__.py").exists()
    if is_namespace and (spec := PathFinder.find_spec(top, [here])):
        sys.modules[top] = module_from_spec(spec)
