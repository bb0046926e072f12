"""Taking darknet's cfg, weights and names files into a YOLO's settings."""

import logging
from pathlib import Path
from typing import Any

from halfstep.class_names import read_names
from halfstep.config.models import DarknetSettings, ModelSettings, YoloSettings
from halfstep.engine.checkpoint.weight_sources import Weights
from halfstep.errors import InputError
from halfstep.models.yolo.cfg import parse_cfg
from halfstep.models.yolo.layers import Architecture, Head
from halfstep.models.yolo.model import architecture_of
from halfstep.models.yolo.weights_file import read_weights_file
from halfstep.text_files import read_text

log = logging.getLogger(__name__)

_MAX_CFG_BYTES = 2**22


def load_cfg(settings: DarknetSettings, weights: str | None) -> None:
    """Put the cfg's text into the settings, so that a checkpoint never needs the file again."""
    if settings.cfg_text is not None:
        return
    path = Path(settings.cfg).expanduser() if settings.cfg else _beside(weights, ".cfg")
    if path is None:
        raise InputError("model=darknet needs model.cfg=FILE, the network's darknet cfg.")
    settings.cfg = settings.cfg or str(path)
    settings.cfg_text = read_text(path, _MAX_CFG_BYTES)
    parse_cfg(settings.cfg_text, str(path))  # now, while errors can name the file


def network_of(settings: YoloSettings | DarknetSettings) -> Architecture:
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
    classes = (
        read_names(names_file) if names_file else [str(number) for number in range(class_count)]
    )
    if len(classes) != class_count:
        raise InputError(
            f"{names_file}: names {len(classes)} classes, but {source} was trained on "
            f"{class_count}. model.names names the weights' classes; a dataset's own are found "
            "with the dataset."
        )
    return Weights(
        source,
        tensors,
        classes,
        _trained_with(source, settings, architecture),
        is_named=bool(names_file),
    )


def _trained_with(
    source: str, settings: YoloSettings | DarknetSettings, architecture: Architecture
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
    path = Path(weights).expanduser() if weights else None
    return (
        path.with_suffix(suffix)
        if path and path.is_file() and path.with_suffix(suffix).is_file()
        else None
    )
