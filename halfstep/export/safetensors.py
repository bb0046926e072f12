"""Exporting a model's tensors, with the config and class names that `load` needs."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from halfstep.config.tools import ExportConfig
from halfstep.engine.checkpoint.weight_sources import METADATA_KEY, read_weights
from halfstep.export.checking import check_read_back
from halfstep.export.sharing import describe_run
from halfstep.files import atomic_write
from halfstep.tasks.base import LoadedModel

_HALF_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def write_safetensors(loaded: LoadedModel[Any], out: Path, config: ExportConfig) -> str:
    module = loaded.task.shared_module(loaded.model)
    tensors = {  # They are copied, since the format refuses tied weights.
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in module.state_dict().items()
    }
    halved = _halved(module, dtype) if (dtype := _HALF_DTYPES.get(config.precision)) else {}
    tensors |= {name: halved[name] for name in tensors if name in halved}
    metadata = {"format": "pt", METADATA_KEY: json.dumps(describe_run(loaded))}
    with atomic_write(out) as partial:
        # `save_file` would ignore the umask, and hide a failed write's cause.
        partial.write_bytes(save(tensors, metadata))
        check_read_back(out, read_weights(str(partial)).tensors, tensors, rtol=0, atol=0)
    which = "all" if module is loaded.model else "the backbone's"
    half = f" The {len(halved)} weight matrices are in {config.precision}." if dtype else ""
    return f"Read back, {which} {len(tensors)} tensors are identical.{half}"


def _halved(module: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """The layers' weight matrices. Anchors, biases and statistics are small, and need the range."""
    rounded = {
        name: weight.detach().to(dtype).contiguous()
        for name, weight in module.named_parameters(remove_duplicate=False)
        if weight.ndim > 1 and "weight" in name.rpartition(".")[2]
    }
    return {name: weight for name, weight in rounded.items() if weight.isfinite().all()}
