"""Reading the file that `weights=` names, and choosing the backbone that can take it."""

from pathlib import Path
from typing import Any

from halfstep.config.models import DetectorOnBackbone, OnBackbone
from halfstep.config.resolve import model_defaults
from halfstep.config.schema import TrainConfig
from halfstep.config.validation import with_defaults
from halfstep.engine.checkpoint.weight_sources import Weights, read_weights
from halfstep.models.yolo.weights_file import is_darknet_file
from halfstep.tasks.darknet_files import read_darknet_weights, with_cfg_text


def read_initial_weights(config: TrainConfig) -> tuple[TrainConfig, Weights | None]:
    """Returns the config too, since the weights may supply a darknet model's cfg."""
    source = config.weights
    if source and is_darknet_file(Path(source).expanduser()):
        config = with_cfg_text(config, source, None)
        return config, read_darknet_weights(source, config.model)
    weights = read_weights(source) if source else None
    return with_cfg_text(config, source, weights), weights


def resolve_backbone(config: TrainConfig, weights: Weights | None) -> TrainConfig:
    """Null backbone keys take the values that `weights` were trained with, or else the model's."""
    model, usual = config.model, model_defaults(config)
    if not isinstance(model, OnBackbone):
        return config
    defaults = {"backbone": usual.backbone, "width": 64 if config.weights else usual.width}
    if isinstance(model, DetectorOnBackbone):
        defaults |= {"stem": "standard", "norm": "frozen" if config.weights else "live"}
    inherited = _trained_with(weights) if weights else {}
    for key in (*defaults, "stem", "version"):
        if inherited.get(key) and hasattr(model, key):
            defaults[key] = inherited[key]
    return with_defaults(config, {f"model.{key}": value for key, value in defaults.items()})


def _trained_with(weights: Weights) -> dict[str, Any]:
    """Our own files record their model's keys. In others, the first kernel reveals the stem."""
    if weights.settings:
        return dict(weights.settings)
    for name, tensor in weights.tensors.items():
        if name.endswith("conv1.weight") and tensor.shape[1:] in ((3, 3, 3), (3, 7, 7)):
            return {"stem": "small" if tensor.shape[-1] == 3 else "standard"}
    return {}
