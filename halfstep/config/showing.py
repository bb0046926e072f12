"""Hydra's flags that show something and start nothing: --cfg, --info, --hydra-help and -sc."""

import os
import re
from argparse import Namespace
from collections.abc import Iterable

from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from omegaconf import Container, OmegaConf, flag_override

from halfstep.config.helper_keys import take_out_helper_keys
from halfstep.config.hydra_job import logging_restored
from halfstep.config.interpolation import Interpolator
from halfstep.config.loader import JOB_NAME, Loader, as_hydra_app, explained, overrides_of
from halfstep.config.request import chosen_folder, default_folder, folder_of, request_from
from halfstep.config.targets import escaped
from halfstep.errors import InputError, did_you_mean


def show(typed: dict[str, str], commands: Iterable[str]) -> None:
    with as_hydra_app(), logging_restored(), explained():
        loader = Loader(typed)
        hydra, name, overrides = Hydra(JOB_NAME, loader), loader.config_name, overrides_of(typed)
        if "--hydra-help" in typed:
            hydra.hydra_help(name, get_args_parser(), Namespace(overrides=[]))
        elif "--info" in typed:
            hydra.show_info(typed["--info"], name, overrides)
        elif "--shell-completion" in typed:
            _complete(hydra, name, overrides, commands)
        else:
            _show_config(hydra, loader, typed)


def _show_config(hydra: Hydra, loader: Loader, typed: dict[str, str]) -> None:
    """As `Hydra.show_cfg`, but with our checks, and resolved as a run would resolve it."""
    composition = loader.compose(overrides_of(typed))
    config, interpolator = composition.config, Interpolator(composition.config)
    if (resume := interpolator.get("resume")) not in (None, "auto"):
        raise InputError(
            "--cfg shows the config of a new run. A resume starts from its run's own: see "
            f"{(folder_of(str(resume)) or 'RUN')!s}/config.yaml."
        )
    take_out_helper_keys(composition, interpolator.tree, is_whole=True)
    if "--resolve" in typed:
        request_from(composition, typed)
        folder = chosen_folder(composition, interpolator) or default_folder(interpolator)
        interpolator.set_folder(folder)
        config.hydra.run.dir = escaped(folder)
        config.hydra.runtime.output_dir = escaped(os.path.abspath(folder))  # noqa: PTH100
        config.hydra.job.num = 0
        for name, section in interpolator.tree.items():
            config[name] = escaped(interpolator.resolve((name,), section))
    HydraConfig.instance().set_config(config)
    with flag_override(config.hydra, "readonly", None):
        shown = hydra.get_sanitized_cfg(config, typed["--cfg"])
    if (package := typed.get("--package", "_global_")) != "_global_":
        absent = object()
        if (shown := OmegaConf.select(config, package, default=absent)) is absent:
            near = did_you_mean(package, map(str, config))
            raise InputError(f"--package {package}: the config has no such key.{near}")
    if not isinstance(shown, Container):
        print("null" if shown is None else shown)
        return
    header = "" if package == "_global_" else f"# @package {package}\n"
    print(header + OmegaConf.to_yaml(shown, resolve="--resolve" in typed), end="")


def _complete(hydra: Hydra, name: str, overrides: list[str], commands: Iterable[str]) -> None:
    """Hydra expects overrides right after the program, where `halfstep` has a command."""
    line = os.environ.get("COMP_LINE", "")
    is_query = any(each.startswith("query=") for each in overrides)
    if is_query and (found := re.match(r"(\S*halfstep)\s+(\S*)(.*)", line)):
        program, command, rest = found.groups()
        if not rest:
            print("\n".join(each for each in commands if each.startswith(command)))
            return
        line = program + rest
    with env_override({"COMP_LINE": line}):
        hydra.shell_completion(name, overrides)
