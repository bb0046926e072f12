"""Choosing the layers of a built-in model that predict faster when folded and prepacked."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, cast

import torch
from torch import nn

from halfstep.config.models import BUILT_IN_MODELS
from halfstep.engine.cpu.prepacking import can_prepack, prepack
from halfstep.engine.keep_fp32 import modules_in_fp32
from halfstep.models.backbones.norms import FrozenBatchNorm
from halfstep.models.moco.split_norm import SplitBatchNorm
from halfstep.tasks.base import LoadedModel

_PLAIN_NORMS = (nn.BatchNorm2d, FrozenBatchNorm, SplitBatchNorm)
# In these packages' modules, a norm declared right after a convolution is all that reads it.
_CHAINING_PACKAGES = ("halfstep.models.", "timm.models.resnet.")


def speed_up_predictions(loaded: LoadedModel[Any]) -> LoadedModel[Any]:
    """Change the model in place. Afterwards it can neither train nor be exported."""
    precision, model = loaded.precision, loaded.model
    has_kernels = precision.device.type == "cpu" and torch.backends.mkldnn.is_available()
    if has_kernels and not precision.is_emulated and loaded.config.model.name in BUILT_IN_MODELS:
        norms, in_fp32 = dict(_norms_by_convolution(model)), modules_in_fp32(model)
        prepack(
            (
                (cast(nn.Conv2d, layer), norms.get(layer))
                for layer in model.modules()
                if can_prepack(layer) and in_fp32.isdisjoint({layer, norms.get(layer)})
            ),
            precision.dtype,
        )
    return loaded


def _norms_by_convolution(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    for parent in model.modules():
        is_known = f"{type(parent).__module__}.".startswith(_CHAINING_PACKAGES)
        if is_known or type(parent) is nn.Sequential:
            for first, second in pairwise(parent.children()):
                is_plain = type(second) in _PLAIN_NORMS and second.weight is not None
                if isinstance(first, nn.Conv2d) and is_plain:
                    yield first, second
