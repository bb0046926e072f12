"""Reading darknet's cfg, weights and names files into a YOLO's config."""

import logging
from pathlib import Path
from typing import Any

from halfstep.class_names import read_names
from halfstep.config.models import DarknetSettings, ModelSettings, YoloSettings
from halfstep.config.schema import TrainConfig
from halfstep.config.validation import with_defaults, with_values
from halfstep.engine.checkpoint.weight_sources import Weights
from halfstep.errors import InputError
from halfstep.models.yolo.cfg import parse_cfg
from halfstep.models.yolo.layers import Architecture, Head
from halfstep.models.yolo.model import Yolo, architecture_of
from halfstep.models.yolo.weights_file import read_weights_file
from halfstep.tasks.base import LoadedModel, Metadata
from halfstep.text_files import read_text

log = logging.getLogger(__name__)

_MAX_CFG_BYTES = 2**22


def with_cfg_text(config: TrainConfig, source: str | None, weights: Weights | None) -> TrainConfig:
    """Copy a darknet model's cfg into the config, so that a checkpoint never needs the file again.

    Without `model.cfg`, it is the cfg of the run that wrote `weights`, or one beside `source`.
    """
    if not isinstance(config.model, DarknetSettings):
        return config
    name, text = config.model.cfg, config.model.cfg_text
    if weights and not name:
        name, text = weights.settings.get("cfg"), weights.settings.get("cfg_text")
    if text is None:
        path = Path(name).expanduser() if name else _beside(source, ".cfg")
        if path is None:
            raise InputError("model=darknet needs model.cfg=FILE, the network's darknet cfg.")
        name, text = name or str(path), read_text(path, _MAX_CFG_BYTES)
        parse_cfg(text, str(path))  # Parse it now, while errors can name the file.
    return with_values(config, {"model.cfg": name, "model.cfg_text": text})


def read_darknet_model(source: str, config: TrainConfig) -> tuple[TrainConfig, Metadata, Weights]:
    """What a checkpoint would say about the model in a darknet weights file."""
    config = with_cfg_text(config, source, None)
    weights = read_darknet_weights(source, config.model)
    if weights.classes is None:
        raise InputError(
            f"weights={source}: holds only a network's first layers, so it can start a training "
            "but cannot predict."
        )
    width, height = network_of(config.model).input_size
    trained_with = {f"model.{key}": value for key, value in weights.settings.items()}
    config = with_defaults(config, trained_with | {"image_size": max(width, height)})
    canvas = {"width": width, "height": height, "resize": "letterbox"}
    return config, {"classes": weights.classes, "canvas": canvas}, weights


def as_yolo(loaded: LoadedModel[Any]) -> Yolo:
    if not isinstance(loaded.model, Yolo):
        raise InputError(
            f"format=darknet: holds only YOLOs, not {loaded.config.model.name}. Use format=onnx."
        )
    return loaded.model


def network_of(settings: ModelSettings) -> Architecture:
    return architecture_of(settings.name, getattr(settings, "cfg_text", None))


def read_darknet_weights(source: str, settings: ModelSettings) -> Weights:
    if not isinstance(settings, YoloSettings | DarknetSettings):
        raise InputError(
            f"weights={source}: is a darknet file, which needs a YOLO, not model={settings.name}."
        )
    architecture = network_of(settings)
    tensors, class_count = read_weights_file(Path(source).expanduser(), architecture)
    if class_count is None:
        return Weights(f"{source} (the first layers)", tensors)
    names_file = Path(settings.names).expanduser() if settings.names else _beside(source, ".names")
    classes = read_names(names_file) if names_file else list(map(str, range(class_count)))
    if len(classes) != class_count:
        raise InputError(
            f"{names_file}: names {len(classes)} classes, but {source} was trained on "
            f"{class_count}. model.names names the weights' classes; a dataset's own are found "
            "with the dataset."
        )
    trained_with = _trained_with(source, settings, architecture)
    return Weights(source, tensors, classes, trained_with, is_named=bool(names_file))


def _trained_with(
    source: str, settings: ModelSettings, architecture: Architecture
) -> dict[str, Any]:
    """The heads' anchors and scale: darknet's, unless a cfg beside the file says otherwise."""
    if isinstance(settings, DarknetSettings):
        return {"name": settings.name, "anchors": architecture.anchors}
    if cfg := _beside(source, ".cfg"):
        architecture = parse_cfg(read_text(cfg, _MAX_CFG_BYTES), str(cfg))
        log.info(f"The anchors are read from {cfg}.")
    scale = next(layer.scale_xy for layer in architecture.layers if isinstance(layer, Head))
    return {"name": settings.name, "anchors": architecture.anchors, "scale_xy": scale}


def _beside(weights: str | None, suffix: str) -> Path | None:
    """The file with that suffix and the weights file's name, if there is one."""
    path = Path(weights or "").expanduser()
    sibling = path.with_suffix(suffix) if path.is_file() else None
    return sibling if sibling and sibling.is_file() else None
