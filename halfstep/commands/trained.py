"""Loading a finished model, for the commands that use one."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from halfstep.commands.darknet_files import load_cfg, network_of, read_darknet_weights
from halfstep.commands.detection import check_canvas, stride_of
from halfstep.commands.families import build_model
from halfstep.config.automatic import with_defaults
from halfstep.config.datasets import DetectionData
from halfstep.config.groups import compose_tree
from halfstep.config.models import DarknetSettings, YoloSettings
from halfstep.config.resume import read_saved_config
from halfstep.config.schema import TrainConfig
from halfstep.config.tools import ModelRequest, UsesModel
from halfstep.config.validation import set_key, validate
from halfstep.data.canvas import Canvas
from halfstep.engine.checkpoint.weight_sources import Weights, read_weights
from halfstep.engine.contract import Model
from halfstep.engine.device import choose_device, set_up_device, to_device
from halfstep.engine.keep_fp32 import keep_in_fp32
from halfstep.engine.precision import Precision, choose_precision
from halfstep.errors import InputError, first_line
from halfstep.models.yolo.weights_file import is_darknet_file


@dataclass(frozen=True)
class Trained:
    """A model in evaluation mode, with all that is needed to prepare its input."""

    model: Model
    config: TrainConfig
    facts: dict[str, Any]  # as in a checkpoint's `data`
    weights: Weights
    precision: Precision

    @property
    def classes(self) -> list[str]:
        return list(self.facts["classes"])

    @property
    def canvas(self) -> Canvas:
        return Canvas(**self.facts["canvas"])


def load_trained(options: UsesModel, request: ModelRequest) -> Trained:
    is_darknet = is_darknet_file(Path(options.weights).expanduser())
    config, facts, weights = (_from_darknet if is_darknet else _from_halfstep)(
        options.weights, request
    )
    if isinstance(config.data, DetectionData):
        facts["canvas"] = vars(_canvas(config, Canvas(**facts["canvas"]), options.image_size))
    config.image_size = options.image_size or config.image_size
    model = build_model(config, facts["classes"])
    try:
        unfilled = model.load_state_dict(weights.tensors, strict=False).missing_keys
    except RuntimeError as error:
        unfilled = [first_line(error)]
    if any(not name.endswith("num_batches_tracked") for name in unfilled):
        raise InputError(
            f"weights={options.weights}: does not fit the model that these keys describe. Leave "
            "the model keys out."
        )
    device = choose_device(options.device)
    set_up_device(device, deterministic=False)
    to_device(model.eval(), device)
    if options.precision != "fp32":
        keep_in_fp32(model, config.precision.keep_fp32, device)
    return Trained(
        model,
        config,
        facts,
        weights,
        Precision(choose_precision(options.precision, device), device),
    )


def _from_halfstep(
    source: str, request: ModelRequest
) -> tuple[TrainConfig, dict[str, Any], Weights]:
    weights = read_weights(source)
    if weights.checkpoint is None:
        raise InputError(
            f"weights={source}: holds tensors alone, with no model or class names. Name a halfstep "
            "run, checkpoint or export, or a darknet file."
        )
    tree = read_saved_config(weights.checkpoint["config"]).model_dump(mode="json")
    given = compose_tree({"model": request.name}, {})["model"] if request.name else tree["model"]
    if "_target_" in given:
        tree["model"]["_target_"] = given["_target_"]
    if given.get("name") != tree["model"]["name"]:
        raise InputError(
            f"model={request.name}: {source} holds {tree['model']['name']}. Leave model= out."
        )
    for key, value in request.values.items():
        set_key(tree, key, value)
    return validate(tree, TrainConfig), dict(weights.checkpoint["data"]), weights


def _from_darknet(
    source: str, request: ModelRequest
) -> tuple[TrainConfig, dict[str, Any], Weights]:
    config = validate(
        compose_tree({"model": request.name or "darknet"}, request.values), TrainConfig
    )
    if isinstance(config.model, DarknetSettings):
        load_cfg(config.model, source)
    weights = read_darknet_weights(source, config.model)
    if weights.classes is None:
        raise InputError(
            f"weights={source}: holds only a network's first layers, which can only start a "
            "training."
        )
    assert isinstance(config.model, YoloSettings | DarknetSettings)
    assert isinstance(config.data, DetectionData)
    config.model = with_defaults(config.model, weights.settings)
    width, height = network_of(config.model).input_size
    config.image_size = max(width, height)
    canvas = {"width": width, "height": height, "resize": config.data.resize}
    return config, {"classes": weights.classes, "canvas": canvas}, weights


def _canvas(config: TrainConfig, saved: Canvas, image_size: int | None) -> Canvas:
    """The one that the model was trained on, at another size or resizing if those were typed."""
    assert isinstance(config.data, DetectionData)
    canvas = saved.at_size(image_size, stride_of(config.model, image_size)) if image_size else saved
    return check_canvas(config.model, replace(canvas, resize=config.data.resize))
