"""Reading the file that `weights=` names, and choosing the model and backbone that can take it."""

from collections.abc import Sequence
from pathlib import Path

from halfstep.config.models import BUILT_IN_MODELS, DetectorOnBackbone, OnBackbone
from halfstep.config.resolve import model_defaults
from halfstep.config.schema import TrainConfig
from halfstep.config.validation import with_defaults
from halfstep.engine.checkpoint.transfer import Transfer, load_initial_weights
from halfstep.engine.checkpoint.weight_sources import Weights, find_weights, read_weights
from halfstep.engine.contract import Model
from halfstep.errors import InputError
from halfstep.models.yolo.weights_file import is_darknet_file
from halfstep.tasks import darknet_files
from halfstep.tasks.foreign_weights import recognised

_SHAPING_KEYS = ("backbone", "width", "stem", "cfg")  # These decide the backbone's tensors.


def model_in(source: str, path: Path) -> str | None:
    """Return the built-in model that a file holds. None if it holds only a backbone."""
    if is_darknet_file(path):
        return darknet_files.yolo_for(path, None)
    weights = recognised(read_weights(source, path))
    if tensors := darknet_files.darknet_tensors(weights):
        return darknet_files.yolo_for(path, tensors)
    name: str | None = weights.settings.get("name")
    if name and name not in BUILT_IN_MODELS:
        raise InputError(
            f"weights={source}: holds your own model, and a checkpoint never says which code to "
            f"run. Give model={name}, or another model to load its backbone into."
        )
    return name


def read_initial_weights(config: TrainConfig) -> tuple[TrainConfig, Weights | None]:
    """Returns the config too, since the weights may supply a darknet model's cfg."""
    if not config.weights:
        return darknet_files.with_cfg(config, None, None), None
    return read_weights_for(config, config.weights, find_weights(config.weights))


def read_weights_for(config: TrainConfig, source: str, path: Path) -> tuple[TrainConfig, Weights]:
    """Read any kind of weights. A darknet file can only be read for a known network."""
    if is_darknet_file(path):
        return darknet_files.read_darknet_weights(config, source, path)
    weights = recognised(read_weights(source, path))
    if darknet_files.is_darknet_network(config.model) and darknet_files.darknet_tensors(weights):
        return darknet_files.read_darknet_weights(config, source, path, weights)
    return darknet_files.with_cfg(config, path, weights), weights


def resolve_backbone(config: TrainConfig, weights: Weights | None) -> TrainConfig:
    """Null backbone keys take the values that `weights` were trained with, or else the model's."""
    model, usual = config.model, model_defaults(config)
    if not isinstance(model, OnBackbone):
        return config
    defaults = {"backbone": usual.backbone, "width": 64 if weights else usual.width}
    if isinstance(model, DetectorOnBackbone):
        defaults |= {"stem": "standard", "norm": "frozen" if weights else "live"}
    inherited = weights.settings if weights else {}
    for key in (*defaults, "stem", "version"):
        if inherited.get(key) and hasattr(model, key):
            defaults[key] = inherited[key]
    return with_defaults(config, {f"model.{key}": value for key, value in defaults.items()})


def start_from(
    weights: Weights, model: Model, config: TrainConfig, classes: Sequence[str]
) -> Transfer:
    """Load initial weights. If they were made for another network, say which keys would fit."""
    theirs = weights.settings
    keys = [
        f"model.{key}={theirs[key]}"
        for key in _SHAPING_KEYS
        if theirs.get(key) and theirs[key] != getattr(config.model, key, theirs[key])
    ]
    if not keys and theirs.get("name", config.model.name) != config.model.name:
        keys = [f"model={theirs['name']}"]
    advice = f"It was made for {' '.join(keys)}, so give that." if keys else None
    return load_initial_weights(model, weights, classes, config.weights_part, advice)
