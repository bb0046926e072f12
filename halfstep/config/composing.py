"""Composing a few groups, for the commands that take the rest from a checkpoint."""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from halfstep.config.arguments import SOURCE_FLAGS
from halfstep.config.groups import list_groups
from halfstep.config.interpolation import Interpolator
from halfstep.config.loader import Loader, as_hydra_app, overrides_of
from halfstep.config.optimizers import SAM_NAMES
from halfstep.config.own_optimizers import set_values
from halfstep.config.schema import TrainConfig
from halfstep.config.targets import find_targets, is_trusted
from halfstep.config.validation import Tree
from halfstep.errors import InputError, did_you_mean


def compose_tree(choices: dict[str, str], values: dict[str, Any]) -> Tree:
    """The chosen YAML files with the values on top. `choices` may hold --config-dir too."""
    with as_hydra_app():
        composition = Loader(choices, reads_own_root=False).compose(overrides_of(choices))
        tree = {}
        for name, section in (interpolator := Interpolator(composition.config)).tree.items():
            if name in TrainConfig.model_fields:
                try:
                    tree[name] = interpolator.resolve((name,), section)
                except InputError:  # It may point at a value that only training had.
                    tree[name] = section
    set_values(tree, values, partial(read_optimizer, choices))
    return tree


def read_optimizer(typed: Mapping[str, str], option: str) -> Tree:
    """The keys of one option of `optimizer`, for SAM's base. `typed` says where files are."""
    sources = {key: text for key, text in typed.items() if key in SOURCE_FLAGS}
    options = Loader(sources).get_group_options("optimizer")
    if option not in options:
        bases = [each for each in options if each not in SAM_NAMES]
        raise InputError(
            f"optimizer.base={option}: choose from {', '.join(bases)}.{did_you_mean(option, bases)}"
        )
    return cast(Tree, compose_tree(sources | {"optimizer": option}, {})["optimizer"])


def arguments_naming_targets(tree: Tree, experiment: str | None) -> dict[str, str]:
    """What to type to name a config's own code again: its YAML files, or else the keys."""
    found, choices = find_targets(tree), {}
    own = {key: target for key, target in found.items() if target and not is_trusted(key, target)}
    if not own:
        return {}
    # Composing is slow, so only the groups that may hold the code are tried.
    holders = {"model", *(key.partition(".")[0] for key in own)}
    names = {key: tree[key].get("name") for key in holders if isinstance(tree.get(key), dict)}
    for group, options in list_groups().items():
        option = experiment if group == "experiment" else names.get(group)
        if option in options and own.items() & _targets_of({group: option}).items():
            choices[group] = option
    named = _targets_of(choices)
    return choices | {key: target for key, target in own.items() if named.get(key) != target}


def _targets_of(choices: dict[str, str]) -> dict[str, Any]:
    try:
        return find_targets(compose_tree(choices, {}))
    except InputError:  # The files may have been edited since the run began.
        return {}
