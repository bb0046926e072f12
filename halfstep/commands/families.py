"""From a config to its family's model and workload, with the initial weights in place."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from halfstep.commands.darknet_files import load_cfg, read_darknet_weights
from halfstep.commands.detection import build_detector, prepare_detection
from halfstep.commands.whole_images import build_encoder_model, prepare_whole_images
from halfstep.commands.workload import Workload
from halfstep.config.automatic import resolve_backbone
from halfstep.config.datasets import ImageData
from halfstep.config.models import DarknetSettings
from halfstep.config.schema import TrainConfig
from halfstep.engine.checkpoint.format import Checkpoint
from halfstep.engine.checkpoint.transfer import load_initial_weights
from halfstep.engine.checkpoint.weight_sources import Weights, read_weights
from halfstep.engine.contract import Model
from halfstep.engine.distributed.processes import SINGLE_PROCESS, Processes
from halfstep.models.yolo.weights_file import is_darknet_file


def build_model(config: TrainConfig, classes: Sequence[str]) -> Model:
    build = build_encoder_model if isinstance(config.data, ImageData) else build_detector
    return build(config.model, classes)


def prepare_workload(
    config: TrainConfig, resumed: Checkpoint | None = None, processes: Processes = SINGLE_PROCESS
) -> Workload:
    """Resolves all that is automatic in `config`, apart from the hardware."""
    weights = _read_initial_weights(config) if not resumed else None
    resolve_backbone(config, _backbone_of(weights) if weights else {})
    torch.manual_seed(config.seed)
    if isinstance(config.data, ImageData):
        workload = prepare_whole_images(config, processes)
    else:
        has_heads = (
            weights
            and weights.settings.get("name") == config.model.name
            and not config.weights_part
        )
        workload = prepare_detection(
            config, resumed, weights.settings if weights and has_heads else {}, processes
        )
    if weights:
        classes = workload.facts["classes"]
        transfer = load_initial_weights(workload.model, weights, classes, config.weights_part)
        workload.summary["weights"] = "\n".join([weights.origin, *transfer.describe()])
    elif not resumed:
        workload.summary["weights"] = "random"
    return workload


def _read_initial_weights(config: TrainConfig) -> Weights | None:
    """Also loads a darknet model's cfg: its own, or else that of the run in `weights`."""
    source, model = config.weights, config.model
    is_darknet = source and is_darknet_file(Path(source).expanduser())
    weights = read_weights(source) if source and not is_darknet else None
    if isinstance(model, DarknetSettings):
        if weights and not model.cfg:
            model.cfg, model.cfg_text = (weights.settings.get(key) for key in ("cfg", "cfg_text"))
        load_cfg(model, source)
    return read_darknet_weights(source, model) if source and is_darknet else weights


def _backbone_of(weights: Weights) -> dict[str, Any]:
    """The settings that the backbone needs in order to take these weights."""
    for name, tensor in () if weights.settings else weights.tensors.items():
        if name.endswith("conv1.weight") and tensor.shape[1:] in ((3, 3, 3), (3, 7, 7)):
            return {"stem": "small" if tensor.shape[-1] == 3 else "standard"}
    return dict(weights.settings)
