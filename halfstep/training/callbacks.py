"""Building a run's tracker and its user's callbacks."""

from importlib.util import find_spec

from halfstep.config.monitoring import MlflowSettings, WandbSettings
from halfstep.config.schema import TrainConfig
from halfstep.config.targets import instantiate
from halfstep.engine.logging.callbacks import Callback, Callbacks
from halfstep.errors import InputError
from halfstep.training.trackers import MlflowTracker, WandbTracker


def build_callbacks(config: TrainConfig, *, is_main: bool) -> Callbacks:
    """Only the main process has any."""
    if not is_main:
        return Callbacks()
    callbacks: dict[str, Callback] = {}
    logger = config.logger
    if logger.name != "none" and not find_spec(logger.name):
        raise InputError(
            f"logger={logger.name}: is not installed. Run pip install 'halfstep[{logger.name}]', "
            "or give logger=none."
        )
    if isinstance(logger, WandbSettings):
        callbacks["logger=wandb"] = WandbTracker(logger)
    elif isinstance(logger, MlflowSettings):
        callbacks["logger=mlflow"] = MlflowTracker(logger)
    for name, keys in config.callbacks.items():
        key = f"callbacks.{name}"
        callbacks[key] = instantiate(key, keys)
        if not isinstance(callbacks[key], Callback):
            raise InputError(f"{key}._target_={keys['_target_']}: must give a halfstep.Callback.")
    return Callbacks(callbacks)
