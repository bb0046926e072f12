"""The YAML files show the whole recipe, and a config cannot be changed once it is checked."""

import pytest
from pydantic import ValidationError

from halfstep.config.composing import compose_tree
from halfstep.config.groups import list_groups
from halfstep.config.request import read_config
from halfstep.config.validation import flatten

# Keys that have no effect under an option, and so are not in its file.
SAM_KEYS = ["optimizer.rho", "optimizer.perturb"]
STEP_KEYS = ["schedule.milestones", "schedule.gamma"]
UNUSED = {
    "precision=fp32": ["precision.keep_fp32", "precision.loss_scale"],
    "precision=bf16": ["precision.loss_scale"],
    "optimizer=sgd": [*SAM_KEYS, "optimizer.beta2", "optimizer.eps"],
    "optimizer=adamw": [*SAM_KEYS, "optimizer.nesterov"],
    "schedule=cosine": STEP_KEYS,
    "schedule=linear": STEP_KEYS,
    "schedule=step": ["schedule.final_factor"],
    "schedule=constant": [*STEP_KEYS, "schedule.final_factor"],
    "checkpoint=none": ["checkpoint."],
}
OPTIONS = [
    (group, option)
    for group, options in list_groups().items()
    for option in options
    if group != "experiment"
]


@pytest.mark.parametrize(("group", "option"), OPTIONS)
def test_every_constant_default_is_written_in_yaml(group, option):
    choices = {group: option}
    if group == "data" and option != "detection":
        choices["model"] = "classifier"
    written = dict(flatten(compose_tree(choices, {})))
    config = read_config(choices)
    chosen = (
        f"{each}={getattr(config, each).name}" for each in ("precision", "optimizer", "schedule")
    )
    unused = [key for each in (*chosen, f"{group}={option}") for key in UNUSED.get(each, [])]
    unused += ["model.on_own_data.width", "model.on_generated_data.width"]  # of ResNets alone
    hidden = [
        key
        for key, value in flatten(config.to_tree())
        if value is not None and key not in written and not key.startswith(tuple(unused))
    ]
    assert hidden == []


def test_a_config_is_frozen():
    config = read_config({})
    for section, key in ((config, "epochs"), (config.data, "cache"), (config.model, "anchors")):
        with pytest.raises(ValidationError, match="frozen"):
            setattr(section, key, None)
