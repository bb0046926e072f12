"""Running one request as a Hydra job: with its folder, its `hydra.callbacks` and its logging."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from hydra._internal.callbacks import Callbacks
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log, run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from halfstep.config.arguments import SHOWING_FLAGS
from halfstep.config.loader import Composition, Loader, as_hydra_app, explained, overrides_of
from halfstep.config.request import TrainRequest, request_from
from halfstep.config.targets import allow_imports_from_working_folder, escaped, find_targets
from halfstep.engine.checkpoint.run_files import make_output_folder
from halfstep.errors import InputError
from halfstep.files import user_path
from halfstep.terminal import console_replaced_by_root_logger

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class HydraJob:
    request: TrainRequest
    loader: Loader | None = None  # None in a child process, whose parent has run the callbacks

    def run(self, train: Callable[[TrainRequest], T], name: Callable[[TrainRequest], str]) -> T:
        """`name` gives the end of a new folder's name, for a run that has chosen no folder."""
        with as_hydra_app():
            if self.loader is None:
                HydraConfig.instance().set_config(_config_of(self.request))
                return _with_logging(train, self.request)
            with _folder_for(self.request, name) as folder:
                request = request_from(self.loader.latest, self.request.typed, folder)
                hydra = self.loader.latest.config.hydra
                if hydra.callbacks or hydra.output_subdir or hydra.job.env_set:
                    return _with_callbacks(train, request, self.loader)
                # Hydra's own runner has nothing to add, and cannot hold a folder such as `${x`.
                return HydraJob(request).run(train, name)


def read_job(typed: dict[str, str], *, reads_own_root: bool = True) -> HydraJob | None:
    """None if the arguments or a YAML file ask for a sweep."""
    if "--multirun" in typed:
        return None
    if flags := [key for key in typed if key in SHOWING_FLAGS]:
        raise InputError(f"{flags[0]}: works only on the command line of `halfstep train`.")
    with as_hydra_app():
        loader, overrides = Loader(typed, reads_own_root=reads_own_root), overrides_of(typed)
        composition = loader.compose(overrides, RunMode.MULTIRUN)  # This skips what is swept.
        hydra = composition.config.hydra
        wants_one = "--run" in typed or composition.typed_values.get("resume", "auto") != "auto"
        if hydra.mode == RunMode.MULTIRUN and not wants_one:
            return None
        if composition.swept or "???" in composition.choices.values():
            loader.compose(overrides)  # This raises, and says why.
        if hydra.sweeper.get("params") and not wants_one:
            log.warning("hydra.sweeper.params is not used. Add -m, or set hydra.mode: MULTIRUN.")
        hydra.mode = RunMode.RUN
        return HydraJob(request_from(composition, typed), loader)


def allow_own_callbacks(composition: Composition) -> None:
    for target in find_targets(OmegaConf.to_container(composition.config.hydra.callbacks)).values():
        allow_imports_from_working_folder(str(target))


@contextmanager
def logging_restored() -> Iterator[None]:
    """Hydra configures the root logger, which belongs to the calling program."""
    root = logging.getLogger()
    loggers = [
        each for each in root.manager.loggerDict.values() if isinstance(each, logging.Logger)
    ]
    enabled = [each for each in loggers if not each.disabled]
    handlers, level = list(root.handlers), root.level
    try:
        yield
    finally:
        for added in set(root.handlers) - set(handlers):
            added.close()
        root.handlers = handlers
        root.setLevel(level)
        for logger in enabled:
            logger.disabled = False


def _with_callbacks(train: Callable[[TrainRequest], T], request: TrainRequest, loader: Loader) -> T:
    """What `Hydra.run` does, except that an error reaches the caller with nothing printed."""
    config, results, errors = loader.latest.config, [], []

    def task(_config: DictConfig) -> Any:
        try:
            results.append(_with_logging(train, request))
        except Exception as error:
            errors.append(error)
            raise
        return results[0]

    config.hydra.run.dir = request.hydra["run"]["dir"]
    with open_dict(config):
        config.run_dir = escaped(request.values.get("run_dir"))
    allow_own_callbacks(loader.latest)
    with explained():
        callbacks = Callbacks(config)
    callbacks.on_run_start(config=config, config_name=loader.config_name)
    context = HydraContext(config_loader=loader, callbacks=callbacks)
    with explained():
        ended = run_job(task, config, "hydra.run.dir", None, context, configure_logging=False)
    callbacks.on_run_end(config=config, config_name=loader.config_name, job_return=ended)
    if errors:
        raise errors[0]
    return results[0]


def _with_logging(train: Callable[[TrainRequest], T], request: TrainRequest) -> T:
    """Where the user has configured `hydra.job_logging`, it replaces our console."""
    settings = DictConfig(request.hydra["job_logging"])
    if settings.get("root") is None:
        return train(request)
    root = logging.getLogger()
    with logging_restored(), console_replaced_by_root_logger():
        with explained():
            configure_log(settings, OmegaConf.create({"v": request.hydra["verbose"]}).v)
        ours = str(Path(HydraConfig.get().runtime.output_dir, "train.log"))
        for handler in list(root.handlers):
            if getattr(handler, "baseFilename", None) == ours:  # The run writes that file itself.
                root.removeHandler(handler)
                handler.close()
        return train(request)


@contextmanager
def _folder_for(request: TrainRequest, name: Callable[[TrainRequest], str]) -> Iterator[str | None]:
    """Create the folder before the job starts, as Hydra does, but leave none that stays empty."""
    chosen = request.values.get("run_dir")
    path = user_path(chosen or request.hydra["run"]["dir"])
    created = [each for each in (path, *path.parents) if not each.exists()]
    # Under torchrun, the main process tells the others where the run is.
    if chosen or (request.new_run and os.environ.get("RANK", "0") == "0"):
        path = make_output_folder(chosen, "" if chosen else name(request))
        created = created if chosen else [path, *created]
        chosen = chosen or str(path)
    try:
        yield chosen
    finally:
        for folder in created:
            with suppress(OSError):
                folder.rmdir()


def _config_of(request: TrainRequest) -> DictConfig:
    config = OmegaConf.create(escaped(request.groups))
    config.hydra = OmegaConf.merge(OmegaConf.structured(HydraConf), request.hydra)
    assert isinstance(config, DictConfig)
    return config
