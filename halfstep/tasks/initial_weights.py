"""Reading the file that `weights=` names, and choosing the model and backbone that can take it."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from halfstep.config.models import BUILT_IN_MODELS, DetectorOnBackbone, OnBackbone, YoloSettings
from halfstep.config.resolve import model_defaults
from halfstep.config.schema import TrainConfig
from halfstep.config.validation import with_defaults, with_values
from halfstep.engine.checkpoint.transfer import Transfer, load_initial_weights
from halfstep.engine.checkpoint.weight_sources import Weights, find_weights, read_weights
from halfstep.engine.contract import Model
from halfstep.errors import InputError
from halfstep.models.backbones.base import TIMM_PREFIX, Backbone
from halfstep.models.yolo.weights_file import is_darknet_file
from halfstep.tasks import darknet_files
from halfstep.tasks.foreign_weights import coco_classes, recognised
from halfstep.tasks.published_weights import COCO, is_published_name, published_source

log = logging.getLogger(__name__)

_BACKBONE_KEYS = ("width", "stem", "norm", "input_mean", "input_std")
_SHAPING_KEYS = ("backbone", "width", "stem", "cfg")  # These decide the backbone's tensors.


def model_in(source: str, path: Path) -> str | None:
    """Return the built-in model that a file holds. None if it holds only a backbone."""
    if is_darknet_file(path):
        return darknet_files.yolo_for(path, None)
    weights = recognised(read_weights(source, path), path)
    if tensors := darknet_files.darknet_tensors(weights):
        return darknet_files.yolo_for(path, tensors)
    name: str | None = weights.settings.get("name")
    if name and name not in BUILT_IN_MODELS:
        raise InputError(
            f"weights={source}: holds your own model, and a checkpoint never says which code to "
            "run. Give model=NAME: that one, or another to load its backbone into."
        )
    return name


def read_initial_weights(config: TrainConfig) -> tuple[TrainConfig, Weights | None]:
    """Returns the config too, since the weights may supply a darknet model's cfg."""
    if not config.weights:
        return darknet_files.with_cfg(config, None, None), None
    return read_weights_for(config, config.weights)


def read_weights_for(
    config: TrainConfig, source: str, path: Path | None = None
) -> tuple[TrainConfig, Weights]:
    """Read any kind of weights. A darknet file can only be read for a known network."""
    if is_published_name(source):
        config, address = published_source(config, source)
        config, weights = read_weights_for(config, address)
        if source == COCO and not weights.is_named:
            weights = weights._replace(classes=list(coco_classes().values()), is_named=True)
        return config, weights._replace(origin=address.partition("#")[0])
    path = path or find_weights(source)
    if is_darknet_file(path):
        return darknet_files.read_darknet_weights(config, source, path)
    weights = recognised(read_weights(source, path), path)
    if darknet_files.is_darknet_network(config.model) and darknet_files.darknet_tensors(weights):
        return darknet_files.read_darknet_weights(config, source, path, weights)
    return darknet_files.with_cfg(config, path, weights), weights


def resolve_backbone(config: TrainConfig, weights: Weights | None) -> TrainConfig:
    """Null backbone keys take the values that `weights` were trained with, or else the model's."""
    model, usual = config.model, model_defaults(config)
    if not isinstance(model, OnBackbone):
        return config
    inherited = weights.settings if weights else {}
    backbone = model.backbone or inherited.get("backbone") or usual.backbone
    if not backbone:
        if keys := [key for key in _BACKBONE_KEYS if getattr(model, key, None)]:
            raise InputError(
                f"model.{keys[0]}: does not apply to darknet's own backbone. Leave it out, or "
                "choose a model.backbone."
            )
        return config

    config = with_defaults(config, {"model.backbone": backbone})
    defaults: dict[str, Any] = {"width": 64 if weights else usual.width}
    if isinstance(model, DetectorOnBackbone):
        is_frozen = weights and not isinstance(model, YoloSettings)
        defaults |= {"stem": "standard", "norm": "frozen" if is_frozen else "live"}
    for key in (*_BACKBONE_KEYS, "version"):
        if inherited.get(key) and hasattr(model, key):
            defaults[key] = inherited[key]
    if backbone.startswith(TIMM_PREFIX):
        defaults = _timm_normalisation(backbone) | defaults
        if (model.width or 64, model.stem or "standard") != (64, "standard"):
            log.warning(f"model.width and model.stem shape our ResNets, and not {backbone}.")
        config = with_values(config, {"model.width": 64, "model.stem": "standard"})
    return with_defaults(config, {f"model.{key}": value for key, value in defaults.items()})


def _timm_normalisation(backbone: str) -> dict[str, Any]:
    from halfstep.models.backbones.timm_backbone import pretrained_cfg  # a slow import

    published = pretrained_cfg(backbone.removeprefix(TIMM_PREFIX))
    return {"input_mean": published.mean, "input_std": published.std}


def at_image_size(weights: Weights, model: Model) -> Weights:
    """Resize the tensors whose shapes depend on the image size that they were trained at."""
    if (backbone := _backbone_of(model)) is None:
        return weights
    resized = {name: backbone.resized(name, each) for name, each in weights.tensors.items()}
    return weights._replace(tensors=resized)


def start_from(
    weights: Weights, model: Model, config: TrainConfig, classes: Sequence[str]
) -> Transfer:
    """Load initial weights. If they were made for another network, say which keys would fit."""
    theirs, ours = _shaping_values(weights.settings), _shaping_values(dict(config.model))
    keys = [
        f"model.{key}={each}"
        for key, each in theirs.items()
        if each and each != ours.get(key, each)
    ]
    if not keys and (name := weights.settings.get("name", config.model.name)) != config.model.name:
        keys = [f"model={name}"]
    size = getattr(_backbone_of(model), "published_size", None)
    if not keys and not weights.checkpoint and size not in (None, config.image_size):
        keys = [f"image_size={size}"]
    advice = f"It was made for {' '.join(keys)}, so give that." if keys else None
    is_same = str(theirs.get("backbone")).startswith(TIMM_PREFIX) and (
        theirs["backbone"] == ours.get("backbone")
    )
    weights = at_image_size(weights, model)
    return load_initial_weights(
        model, weights, classes, config.weights_part, advice, is_same_backbone=is_same
    )


def _shaping_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    values = {key: settings[key] for key in _SHAPING_KEYS if key in settings}
    if values.get("backbone"):  # A timm tag chooses weights, and not shapes.
        values["backbone"] = str(values["backbone"]).partition(".")[0]
    return values


def _backbone_of(model: Model) -> Backbone | None:
    return next((each for each in model.modules() if isinstance(each, Backbone)), None)
