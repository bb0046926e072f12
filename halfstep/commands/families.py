"""From a config to its family's workload, with the initial weights in place."""

from collections.abc import Sequence
from typing import Any

import torch

from halfstep.commands.detection import build_detector, prepare_detection
from halfstep.commands.whole_images import build_encoder_model, prepare_whole_images
from halfstep.commands.workload import Workload
from halfstep.config.automatic import resolve_backbone
from halfstep.config.models import ClassifierSettings, MocoSettings, ModelSettings
from halfstep.config.schema import TrainConfig
from halfstep.engine.checkpoint_file import Checkpoint
from halfstep.engine.contract import Model
from halfstep.engine.transfer import load_initial_weights
from halfstep.engine.weight_sources import Weights, read_weights


def build_model(settings: ModelSettings, classes: Sequence[str]) -> Model:
    if isinstance(settings, ClassifierSettings | MocoSettings):
        return build_encoder_model(settings, classes)
    return build_detector(settings, classes)


def prepare_workload(config: TrainConfig, resumed: Checkpoint | None = None) -> Workload:
    """Resolves all that is automatic in `config`, apart from the hardware."""
    weights = read_weights(config.weights) if config.weights and not resumed else None
    resolve_backbone(config, _backbone_of(weights) if weights else {})
    torch.manual_seed(config.seed)
    if isinstance(config.model, ClassifierSettings | MocoSettings):
        workload = prepare_whole_images(config)
    else:
        donor = weights.checkpoint if weights and not config.weights_part else None
        workload = prepare_detection(config, resumed, donor)
    if weights:
        classes = workload.facts["classes"]
        transfer = load_initial_weights(workload.model, weights, classes, config.weights_part)
        workload.summary["weights"] = "\n".join([weights.origin, *transfer.describe()])
    elif not resumed:
        workload.summary["weights"] = "random"
    return workload


def _backbone_of(weights: Weights) -> dict[str, Any]:
    """The settings that the backbone needs in order to take these weights."""
    if weights.checkpoint:
        return dict(weights.checkpoint["config"]["model"])
    for name, tensor in weights.tensors.items():
        if name.endswith("conv1.weight") and tensor.shape[1:] in ((3, 3, 3), (3, 7, 7)):
            return {"stem": "small" if tensor.shape[-1] == 3 else "standard"}
    return {}
