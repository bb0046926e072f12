"""What was typed after `halfstep train`, checked as far as it can be without any other file."""

import logging
from dataclasses import dataclass
from typing import Any

from halfstep.config.arguments import parse_values
from halfstep.config.groups import compose_tree, list_groups, parse_choices
from halfstep.config.models import FIT_MODEL
from halfstep.config.schema import TrainConfig
from halfstep.config.validation import Tree, validate
from halfstep.errors import InputError

_NOT_FOR_FIT = ("model", "data", "devices")
_DATA_KEYS_FOR_FIT = ("accept_changes", "transform")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainRequest:
    typed: dict[str, str]
    choices: dict[str, str]
    groups: Tree  # what the choices compose to, without the values
    values: dict[str, Any]
    new_run: TrainConfig | None  # None when `resume` names a run, whose own config applies

    @property
    def arguments(self) -> list[str]:
        return [f"{key}={text}" for key, text in self.typed.items()]


def read_request(typed: dict[str, str]) -> TrainRequest:
    choices = parse_choices(typed)
    groups = compose_tree(choices, {})
    values = parse_values(typed, TrainConfig, list_groups(), groups)
    new_run = None if _names_a_run(values) else validate(compose_tree(choices, values), TrainConfig)
    return TrainRequest(typed, choices, groups, values, new_run)


def read_config(typed: dict[str, str]) -> TrainConfig:
    """The config of a new run."""
    if not (config := read_request(typed).new_run):
        raise InputError("resume= has no meaning here, since this starts a new run.")
    return config


def read_fit_request(typed: dict[str, str]) -> TrainRequest:
    allowed = tuple(f"data.{key}." for key in _DATA_KEYS_FOR_FIT)
    keys = (key for key in typed if not f"{key}.".startswith(allowed))
    if unused := [key for key in keys if key.partition(".")[0] in _NOT_FOR_FIT]:
        raise InputError(
            f"{unused[0]}: does not apply to fit, which takes the model and the data as they are."
        )
    choices = parse_choices(typed)
    groups = compose_tree(choices, {})
    values = parse_values(typed, TrainConfig, list_groups(), groups)
    tree = compose_tree(choices, values)
    usual = compose_tree({}, {})
    for each in (groups, tree):
        unused = _drop_what_fit_supplies(each, usual)
    if unused:
        log.warning(
            f"These keys of the chosen YAML files do not apply to fit: {', '.join(unused)}."
        )
    new_run = None if _names_a_run(values) else validate(tree, TrainConfig)
    return TrainRequest(typed, choices, groups, values, new_run)


def _drop_what_fit_supplies(tree: Tree, usual: Tree) -> list[str]:
    """Returns the sections that had been changed, as an experiment's file may do."""
    kept = {key: tree["data"].get(key, usual["data"][key]) for key in _DATA_KEYS_FOR_FIT}
    usual = usual | {"data": usual["data"] | kept}
    changed = [key for key in _NOT_FOR_FIT if tree[key] != usual[key]]
    tree.update(model={"name": FIT_MODEL}, data=usual["data"], devices=usual["devices"])
    return changed


def _names_a_run(values: dict[str, Any]) -> bool:
    resume = values.get("resume")
    if resume == "auto" and not values.get("run_dir"):
        raise InputError("resume=auto needs run_dir=FOLDER, the folder to start or continue.")
    return resume not in (None, "", "auto")
