"""Composing the YAML groups, with Hydra."""

import re
from importlib import resources
from typing import Any, cast

from hydra import compose, initialize_config_module
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from halfstep.config.validation import Tree, set_key
from halfstep.errors import InputError, did_you_mean

_PACKAGE = "halfstep.conf"


def list_groups() -> dict[str, list[str]]:
    """Each group's options. A file that starts with an underscore is a base for others."""
    return {
        folder.name: sorted(
            file.name.removesuffix(".yaml")
            for file in folder.iterdir()
            if file.name.endswith(".yaml") and not file.name.startswith("_")
        )
        for folder in sorted(resources.files(_PACKAGE).iterdir(), key=lambda folder: folder.name)
        if folder.is_dir() and not folder.name.startswith("_")
    }


def parse_choices(typed: dict[str, str]) -> dict[str, str]:
    """The typed keys that are groups, with their options."""
    groups = list_groups()
    choices = {key: text for key, text in typed.items() if key in groups}
    for group, option in choices.items():
        if option not in groups[group]:
            hint = did_you_mean(option, groups[group])
            if group == "accumulation" and option.lstrip("x").isdigit():
                hint = f" Did you mean accumulation.steps={option.lstrip('x')}?"
            raise InputError(f"{group}={option}: choose from {', '.join(groups[group])}.{hint}")
    return choices


def compose_tree(choices: dict[str, str], values: dict[str, Any]) -> Tree:
    """The chosen YAML files with the values on top. The files may interpolate; the values not."""
    try:
        with initialize_config_module(_PACKAGE, version_base="1.3"):
            composed = compose("config", [f"{group}={option}" for group, option in choices.items()])
        tree = cast(Tree, OmegaConf.to_container(composed))
        for key, value in values.items():
            set_key(tree, key, _escaped(value) if isinstance(value, str) else value)
        return cast(Tree, OmegaConf.to_container(OmegaConf.create(tree), resolve=True))
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise InputError(f"The config cannot be composed: {error}") from None


def _escaped(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
