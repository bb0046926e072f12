"""`halfstep export`: write a model in another format, and keep it only if it reads back alike."""

import logging
from pathlib import Path

from halfstep.config.tools import ExportConfig, ModelRequest
from halfstep.errors import InputError, RunError, first_line
from halfstep.export.darknet import write_darknet
from halfstep.export.onnx import write_onnx
from halfstep.export.safetensors import write_safetensors
from halfstep.inference.loading import load_model

log = logging.getLogger(__name__)

_WRITERS = {"darknet": write_darknet, "safetensors": write_safetensors, "onnx": write_onnx}


def export(config: ExportConfig, request: ModelRequest) -> int:
    out = Path(config.out).expanduser()
    if out.is_dir() or out.resolve() == Path(config.weights).expanduser().resolve():
        raise InputError(
            f"out={config.out}: is {'a folder' if out.is_dir() else 'the source'}. Name a new file."
        )
    loaded = load_model(config.model_copy(update={"device": "cpu", "precision": "fp32"}), request)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        outcome = _WRITERS[config.format](loaded, out)
    except OSError as error:
        raise RunError(f"Cannot write {out} ({first_line(error)}). Choose another out=.") from None
    log.info(f"Exported {loaded.weights.origin} to {out}.\n{outcome}")
    return 0
