"""Exporting a model's tensors, with the config and class names that `load` needs."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save

from halfstep import __version__
from halfstep.engine.checkpoint.weight_sources import METADATA_KEY, read_weights
from halfstep.export.checking import check_read_back
from halfstep.files import atomic_write
from halfstep.tasks.base import LoadedModel


def write_safetensors(loaded: LoadedModel[Any], out: Path) -> str:
    module, config = loaded.task.shared_module(loaded.model), loaded.config.to_saved_tree()
    tensors = {name: tensor.contiguous() for name, tensor in module.state_dict().items()}
    described = {"halfstep": __version__, "config": config, "data": loaded.metadata}
    with atomic_write(out) as partial:
        # `save_file` would hide a failed write's cause in an error of its own.
        partial.write_bytes(save(tensors, {"format": "pt", METADATA_KEY: json.dumps(described)}))
        check_read_back(out, read_weights(str(partial)).tensors, tensors, rtol=0, atol=0)
    which = "all" if module is loaded.model else "the backbone's"
    return f"Read back, {which} {len(tensors)} tensors are identical."
