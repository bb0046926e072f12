"""Where Hydra finds YAML files, and how a user's own primary config is laid over ours."""

import copy
from dataclasses import replace
from pathlib import Path

import yaml
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.default_element import ConfigDefault, GroupDefault, InputDefault
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from halfstep.config.groups import BUILT_IN, is_shipped, own_folder
from halfstep.config.targets import escaped
from halfstep.engine.checkpoint.run_files import SUMMARY
from halfstep.errors import InputError

ROOT = "config"
OURS, CONFIG_PATH, CONFIG_DIR, WORKING_FOLDER = "halfstep", "main", "command-line", "conf/"
_USERS = (CONFIG_PATH, CONFIG_DIR, WORKING_FOLDER)


def search_path(config_path: str | None, config_dir: str | None) -> ConfigSearchPath:
    """The first to have a file wins: --config-path, the built-ins, --config-dir, then conf/."""
    path = create_config_search_path(_source("--config-path", config_path))
    own = own_folder()
    for provider, source in (
        (OURS, f"file://{BUILT_IN}"),
        (CONFIG_DIR, _source("--config-dir", config_dir)),
        (WORKING_FOLDER, own and f"file://{own}"),
    ):
        if source:
            path.prepend(provider, source, anchor=SearchPathQuery(provider="schema"))
    return path


def _source(flag: str, text: str | None) -> str | None:
    if text is None or text.startswith("pkg://"):
        return text
    folder = Path(text.removeprefix("file://")).expanduser().resolve()
    if not folder.is_dir():
        raise InputError(
            f"{flag} {text}: is not a folder. Name a folder of YAML files, relative to the working "
            "folder, and choose a file in it with --config-name."
        )
    return None if folder == BUILT_IN else f"file://{folder}"


class Repository(CachingConfigRepository):
    """Serves the files of one composition, and notes what the user's own files choose.

    Their primary config needs only what differs from ours, since it is given our groups. One that
    is whole, such as a run's config.yaml, is taken as it is.
    """

    def __init__(self, files: ConfigRepository, primary: str | None, *, reads_own_root: bool):
        super().__init__(files)
        self.own_choices: dict[str, str] = {}  # group → the user's file that chooses it
        self.own_files: set[str] = set()
        self.is_whole = False
        self.base: ConfigResult | None = None  # our config.yaml, where it lies beneath the user's
        self._root_choices: set[str] = set()
        if primary is None:
            return
        users = copy.copy(files)
        users.sources = [each for each in files.sources if each.provider in _USERS]
        if (reads_own_root or primary != ROOT) and (root := self._load_root(users)):
            self.cache[f"config_path={ROOT}"] = root
        name = ROOT if self._includes_root(primary, set()) else primary
        root = super().load_config(name)
        if root and self.is_own(name, root) and OmegaConf.is_dict(root.config):
            self._complete(name, root, files)

    def load_config(self, config_path: str) -> ConfigResult | None:
        loaded = super().load_config(config_path)
        if not loaded:
            return None
        entries = loaded.defaults_list or []
        if config_path.startswith("model/"):  # The user's choice beats the model's own.
            loaded.defaults_list = [
                each
                for each in entries
                if not (each.is_override() and _group_of(each) in self._root_choices)
            ]
        if config_path not in self.own_files and self.is_own(config_path, loaded):
            self.own_files.add(config_path)
            self.own_choices |= dict.fromkeys(filter(None, map(_group_of, entries)), config_path)
        return loaded

    @staticmethod
    def is_own(path: str, loaded: ConfigResult) -> bool:
        """In a clone, the user's files lie among ours."""
        if loaded.provider == OURS:
            return not is_shipped(path)
        return loaded.provider in _USERS or not path.startswith("hydra/")

    def _load_root(self, users: ConfigRepository) -> ConfigResult | None:
        source = next((each for each in users.sources if each.is_config(ROOT)), None)
        if not source or not Path(source.path, SUMMARY).is_file():
            return users.load_config(ROOT)
        # A run's config is resolved already, and is repeated from step 0.
        saved = yaml.safe_load(Path(source.path, f"{ROOT}.yaml").read_bytes())
        config = OmegaConf.merge(escaped(saved), {"resume": None})
        return ConfigResult(source.provider, source.full_path(), config, {"package": None}, [])

    def _includes_root(self, name: str, seen: set[str]) -> bool:
        if name == ROOT or name in seen or not (loaded := super().load_config(name)):
            return name == ROOT
        included = filter(None, map(_file_of, loaded.defaults_list or []))
        return any(self._includes_root(each, seen | {name}) for each in included)

    def _complete(self, name: str, root: ConfigResult, files: ConfigRepository) -> None:
        self.own_files.add(name)
        entries = [each for each in root.defaults_list or [] if _file_of(each) != ROOT]
        is_named = all(f"{each}.name" in _names(root) for each in ("model", "data"))
        if is_named and not entries:
            self.is_whole = True
            return
        ours = copy.copy(files)
        ours.sources = [each for each in files.sources if each.provider == OURS]
        self.base = ours.load_config(ROOT)
        assert self.base
        groups = {
            _group_of(each): each
            for each in self.base.defaults_list or []
            if isinstance(each, GroupDefault)
        }
        if not any(each.is_self() for each in entries):
            entries.append(ConfigDefault(path="_self_"))
        named = {_group_of(each): each for each in entries if isinstance(each, GroupDefault)}
        # A copy of our config.yaml chooses nothing: it lists defaults, which its model overrides.
        up_to_model = [*named][: [*named].index("model") + 1] if "model" in named else []
        for group, entry in named.items():
            is_default = group in groups and entry.value == groups[group].value
            if group and not (is_default and group in (*up_to_model, "experiment")):
                self.own_choices[group] = name
                self._root_choices.add(group)
        root.defaults_list = _merged(groups, named, entries)


def _merged(
    ours: dict[str, GroupDefault], named: dict[str, GroupDefault], entries: list[InputDefault]
) -> list[InputDefault]:
    """Our groups keep their order, since a model adjusts its data and an experiment adjusts all.

    The user's other entries, with `_self_`, come before the experiment. They come before the
    model only if the user has listed them so.
    """
    groups = {
        group: replace(entry, value=named[group].value) if group in named else entry
        for group, entry in ours.items()
    }
    model, experiment = groups.pop("model"), groups.pop("experiment")
    places = [at for at, each in enumerate(entries) if _group_of(each) in ours]
    first = places[0] if "model" in named and not named["model"].override else 0
    merged = [
        *(entry for group, entry in groups.items() if group not in named),
        *entries[:first],
        *(entry for group, entry in groups.items() if group in named),
        model,
        *(each for each in entries[first:] if _group_of(each) not in ours),
        experiment,
    ]
    return sorted(merged, key=lambda each: each.is_override())  # Hydra wants overrides last.


def _names(root: ConfigResult) -> set[str]:
    tree = OmegaConf.to_container(root.config)
    sections = tree.items() if isinstance(tree, dict) else ()
    return {f"{key!s}.name" for key, each in sections if isinstance(each, dict) and "name" in each}


def _group_of(entry: InputDefault) -> str:
    is_plain = isinstance(entry, GroupDefault) and entry.package is None
    return str(entry.group).lstrip("/") if isinstance(entry, GroupDefault) and is_plain else ""


def _file_of(entry: InputDefault) -> str:
    if not isinstance(entry, ConfigDefault) or entry.is_self():
        return ""
    return str(entry.path).lstrip("/").removesuffix(".yaml")
