"""Loading a trained model from a run, a checkpoint, an export or a darknet file."""

import copy
from pathlib import Path
from typing import Any

from halfstep.config.groups import compose_tree
from halfstep.config.resume import read_saved_config
from halfstep.config.schema import TrainConfig
from halfstep.config.targets import restore_targets
from halfstep.config.tools import ModelRequest, UsesModel
from halfstep.config.validation import set_key, validate, with_values
from halfstep.engine.checkpoint.weight_sources import Weights, read_weights
from halfstep.engine.device import choose_device, set_up_device, to_device
from halfstep.engine.keep_fp32 import keep_in_fp32
from halfstep.engine.precision import Precision, choose_precision
from halfstep.errors import InputError, first_line
from halfstep.models.yolo.weights_file import is_darknet_file
from halfstep.tasks import task_for
from halfstep.tasks.base import LoadedModel, Metadata
from halfstep.tasks.darknet_files import read_darknet_model


def load_model(options: UsesModel, request: ModelRequest) -> LoadedModel[Any]:
    source = options.weights
    if is_darknet_file(Path(source).expanduser()):
        tree = compose_tree({"model": request.name or "darknet"}, request.values)
        config, metadata, weights = read_darknet_model(source, validate(tree, TrainConfig))
    else:
        config, metadata, weights = _read_saved_model(source, request)
    config = with_values(config, {"image_size": options.image_size or config.image_size})
    task = task_for(config)
    metadata = task.input_metadata(config, metadata, options.image_size)

    model = task.build_model(config, metadata["classes"])
    try:
        unfilled = model.load_state_dict(weights.tensors, strict=False).missing_keys
    except RuntimeError as error:
        unfilled = [first_line(error)]
    if any(not name.endswith("num_batches_tracked") for name in unfilled):
        raise InputError(
            f"weights={source}: does not fit the model that these keys describe. Leave the model "
            "keys out."
        )

    device = choose_device(options.device)
    set_up_device(device, deterministic=False)
    to_device(model.eval(), device)
    if options.precision != "fp32":
        keep_in_fp32(model, config.precision.keep_fp32, device)
    precision = Precision(choose_precision(options.precision, device), device)
    return LoadedModel(task, model, config, metadata, weights, precision)


def _read_saved_model(source: str, request: ModelRequest) -> tuple[TrainConfig, Metadata, Weights]:
    """The config that halfstep saved with the weights, with the typed keys on top."""
    weights = read_weights(source)
    if weights.checkpoint is None:
        raise InputError(
            f"weights={source}: holds tensors alone, with no model or class names. Name a halfstep "
            "run, checkpoint or export, or a darknet file."
        )
    tree = read_saved_config(weights.checkpoint["config"])
    if request.name and request.groups["model"].get("name") != tree["model"]["name"]:
        raise InputError(
            f"model={request.name}: {source} holds {tree['model']['name']}. Leave model= out."
        )
    if "data" in request.typed and request.groups["data"].get("name") != tree["data"]["name"]:
        tree["data"] = copy.deepcopy(request.groups["data"])
    restore_targets(tree, request.groups)
    for key, value in request.values.items():
        set_key(tree, key, value)
    return validate(tree, TrainConfig), dict(weights.checkpoint["data"]), weights
