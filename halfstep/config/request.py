"""What was typed after `halfstep train`, checked as far as it can be without any other file."""

from dataclasses import dataclass
from typing import Any

from halfstep.config.arguments import parse_values
from halfstep.config.groups import compose_tree, list_groups, parse_choices
from halfstep.config.schema import TrainConfig
from halfstep.config.validation import validate
from halfstep.errors import InputError


@dataclass(frozen=True)
class TrainRequest:
    choices: dict[str, str]
    values: dict[str, Any]
    new_run: TrainConfig | None  # None when `resume` names a run, whose own config applies


def read_request(typed: dict[str, str]) -> TrainRequest:
    choices, values = parse_choices(typed), parse_values(typed, TrainConfig, list_groups())
    resume = values.get("resume")
    if resume == "auto" and not values.get("run_dir"):
        raise InputError("resume=auto needs run_dir=FOLDER, the folder to start or continue.")
    if resume and resume != "auto":
        return TrainRequest(choices, values, None)
    return TrainRequest(choices, values, validate(compose_tree(choices, values), TrainConfig))
