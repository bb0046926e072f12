"""Reading darknet's cfg, weights and names files into a YOLO's config."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from halfstep.class_names import read_names
from halfstep.config.models import DarknetSettings, ModelSettings, YoloSettings
from halfstep.config.schema import TrainConfig
from halfstep.config.validation import with_defaults, with_values
from halfstep.engine.checkpoint.weight_sources import Weights
from halfstep.errors import InputError
from halfstep.files import user_path
from halfstep.models.yolo.architectures import ARCHITECTURES, PUBLISHED_TINY_MASKS
from halfstep.models.yolo.cfg import letterbox_of, parse_cfg
from halfstep.models.yolo.layers import Architecture, Head, Route, Shortcut, inputs_of
from halfstep.models.yolo.model import Yolo, architecture_of
from halfstep.models.yolo.weights_file import classes_in, darknet_name, read_weights_file
from halfstep.tasks.base import LoadedModel
from halfstep.text_files import read_text

log = logging.getLogger(__name__)

_MAX_CFG_BYTES = 2**22


def with_cfg(config: TrainConfig, file: Path | None, weights: Weights | None) -> TrainConfig:
    """Copy a darknet model's cfg into the config, so that a checkpoint never needs the file again.

    Without `model.cfg`, it is the cfg of the run that wrote `weights`, or one beside their `file`.
    """
    if not isinstance(config.model, DarknetSettings):
        return config
    name, text = config.model.cfg, config.model.cfg_text
    if weights and not name:
        name, text = weights.settings.get("cfg"), weights.settings.get("cfg_text")
    if text is None:
        path = user_path(name) if name else _beside(file, ".cfg")
        if path is None:
            raise InputError("model=darknet needs model.cfg=FILE, the network's darknet cfg.")
        name, text = name or str(path), read_text(path, _MAX_CFG_BYTES)
        parse_cfg(text, str(path))  # Parse it now, while errors can name the file.
    config = with_values(config, {"model.cfg": name, "model.cfg_text": text})
    return _with_resize(config, text, name or "model.cfg")


def is_darknet_network(settings: ModelSettings) -> bool:
    is_yolo = isinstance(settings, YoloSettings | DarknetSettings)
    return is_yolo and not getattr(settings, "backbone", None)


def network_of(settings: ModelSettings) -> Architecture:
    return architecture_of(settings.name, getattr(settings, "cfg_text", None))


def as_yolo(loaded: LoadedModel[Any]) -> Yolo:
    if not isinstance(loaded.model, Yolo):
        raise InputError(
            f"format=darknet: holds only YOLOs, not {loaded.config.model.name}. Use format=onnx."
        )
    if not is_darknet_network(loaded.config.model):
        raise InputError("format=darknet: cannot hold a YOLO's model.backbone. Use format=onnx.")
    if loaded.model.box_voting:
        raise InputError(
            "format=darknet: cannot hold box voting. Add model.box_voting=false, or use ONNX."
        )
    return loaded.model


def darknet_tensors(weights: Weights) -> dict[str, Tensor]:
    """The tensors under our names, if a PyTorch port of darknet saved them. Otherwise none."""
    renamed = {darknet_name(name): each for name, each in weights.tensors.items()}
    is_port = renamed.keys() != weights.tensors.keys() and len(renamed) == len(weights.tensors)
    return renamed if is_port else {}


def yolo_for(file: Path, tensors: dict[str, Tensor] | None) -> str | None:
    """Name the model that a darknet file, or the `tensors` read from a port's file, belong to."""
    if _beside(file, ".cfg"):
        return "darknet"
    for name, architecture in ARCHITECTURES.items():
        if tensors is None:
            with suppress(InputError):
                read_weights_file(file, architecture)
                return name
        elif classes_in(tensors, architecture):
            return name
    return None


def read_darknet_weights(
    config: TrainConfig, source: str, file: Path, ported: Weights | None = None
) -> tuple[TrainConfig, Weights]:
    """Read a darknet file, or take a port's tensors, with the cfg and names that go with them."""
    config = with_cfg(config, file, None)
    settings = config.model
    if not isinstance(settings, YoloSettings | DarknetSettings):
        raise InputError(
            f"weights={source}: is a darknet file, which needs a YOLO, not model={settings.name}."
        )
    if not is_darknet_network(settings):
        raise InputError(
            f"weights={source}: is a darknet file, which needs darknet's own backbone. Leave "
            "model.backbone out."
        )
    architecture = network_of(settings)
    if ported:
        weights = ported._replace(tensors=darknet_tensors(ported))
        class_count = classes_in(weights.tensors, architecture)
    else:
        tensors, class_count = read_weights_file(file, architecture)
        weights = Weights(source, tensors)
    if class_count is None:
        first_layers = weights._replace(origin=f"{source} (the first layers)", is_first_layers=True)
        return config, weights if ported else first_layers

    names_file = user_path(settings.names) if settings.names else _beside(file, ".names")
    numbers = list(map(str, range(class_count)))
    classes = read_names(names_file, config.data.encoding) if names_file else numbers
    if len(classes) != class_count:
        raise InputError(
            f"{names_file}: names {len(classes)} classes, but {source} was trained on "
            f"{class_count}. model.names names the weights' classes; a dataset's own are found "
            "with the dataset."
        )
    config, heads = _heads_as_trained(config, file, class_count)
    trained_with = {"name": settings.name, **heads}
    return config, weights._replace(
        classes=classes, settings=trained_with, is_named=bool(names_file)
    )


def _heads_as_trained(
    config: TrainConfig, file: Path, class_count: int
) -> tuple[TrainConfig, dict[str, Any]]:
    """The heads' anchors and scale: darknet's, unless a cfg beside the file says otherwise."""
    ours = network_of(config.model)
    if isinstance(config.model, DarknetSettings):
        _warn_of_tiny_mask(ours, class_count, config.model.cfg)
        return config, {"anchors": ours.anchors}
    theirs, masks = ours, _masks(ours)
    if cfg := _beside(file, ".cfg"):
        text = read_text(cfg, _MAX_CFG_BYTES)
        config, theirs = _with_resize(config, text, str(cfg)), parse_cfg(text, str(cfg))
        if _network(theirs) != _network(ours):
            raise InputError(
                f"{cfg}: describes another network than model={config.model.name}. To build it as "
                "written, give model=darknet."
            )
        log.info(f"The anchors are read from {cfg}.")
        _warn_of_tiny_mask(theirs, class_count, cfg)
        masks = _masks(theirs)
    elif class_count != ours.classes:
        log.warning(
            f"{file.with_suffix('.cfg')} is missing, so the weights are taken to have darknet's "
            "stock anchors. If they were trained with others, put their cfg there."
        )
    elif config.model.name == "yolov3_tiny":
        log.info("These are taken for darknet's published weights, which need mask=1,2,3.")
        masks = list(PUBLISHED_TINY_MASKS)
    # Our masks stay, and each of our anchors takes the size that their mask puts in its place.
    sizes = [theirs.anchors[at] for _, at in sorted(zip(_masks(ours), masks, strict=True))]
    scale = next(layer.scale_xy for layer in theirs.layers if isinstance(layer, Head))
    return config, {"anchors": sizes, "scale_xy": scale}


def _warn_of_tiny_mask(architecture: Architecture, class_count: int, cfg: object) -> None:
    tiny = ARCHITECTURES["yolov3_tiny"]
    is_stock = (architecture.anchors, _masks(architecture)) == (tiny.anchors, _masks(tiny))
    if is_stock and class_count == tiny.classes and _network(architecture) == _network(tiny):
        log.warning(
            f"{cfg} has mask=0,1,2 on its second head. If these are darknet's published "
            "yolov3-tiny.weights, change that to mask=1,2,3, or they lose nearly half their AP."
        )


def _with_resize(config: TrainConfig, cfg_text: str, origin: str) -> TrainConfig:
    if (letterbox := letterbox_of(cfg_text, origin)) is None:
        return config
    return with_defaults(config, {"data.resize": "letterbox" if letterbox else "stretch"})


def _masks(architecture: Architecture) -> list[int]:
    """The heads' masks, one after the other."""
    return [at for layer in architecture.layers if isinstance(layer, Head) for at in layer.anchors]


def _network(architecture: Architecture) -> list[object]:
    """What a network computes, apart from what `model` keys can set and how a cfg spells it."""
    described: list[object] = [architecture.channels]
    for number, layer in enumerate(architecture.layers):
        if isinstance(layer, Head):
            described.append((len(layer.anchors), layer.new_coords))
        elif isinstance(layer, Route | Shortcut):
            described.append(replace(layer, sources=tuple(inputs_of(number, layer))))
        else:
            described.append(layer)
    return described


def _beside(weights: Path | None, suffix: str) -> Path | None:
    """The file with that suffix and the weights file's name, if there is one."""
    sibling = weights.with_suffix(suffix) if weights and weights.is_file() else None
    return sibling if sibling and sibling.is_file() else None
