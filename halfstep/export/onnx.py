"""Exporting to ONNX, and running the export against its source."""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from halfstep import __version__
from halfstep.data.image_files import Size
from halfstep.data.shapes import generate_shapes
from halfstep.errors import InputError, RunError
from halfstep.files import atomic_write
from halfstep.inference.prediction import prepare_image
from halfstep.tasks.base import ExportSpec, LoadedModel

_OPSET = 17
_BOX_TOLERANCE = 0.1  # pixels
_SCORE_TOLERANCE = 1e-3
_ROWS_COMPARED = 100
_MIN_FRACTION_AGREEING = 0.9  # of Faster R-CNN's rows: rounding can flip a choice of proposal


class _Deployed(nn.Module):
    """The exporter needs a module, which must own the weights that `spec.forward` uses."""

    def __init__(self, model: nn.Module, spec: ExportSpec) -> None:
        super().__init__()
        self.model, self.spec = model, spec

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.spec.forward(images)


def write_onnx(loaded: LoadedModel[Any], out: Path) -> str:
    try:
        import onnx
        import onnxruntime
    except ImportError:
        raise InputError(
            "format=onnx needs two more packages: pip install onnx onnxruntime"
        ) from None

    spec = loaded.task.export_spec(loaded)
    deployed, is_two_stage = _Deployed(loaded.model, spec).eval(), spec.is_two_stage
    traced, *checks = (prepare_image(loaded, image)["images"] for image in _sample_images())
    axes = {name: {0: "batch"} for name in ("images", *spec.outputs)}
    if is_two_stage:
        axes = {name: {1: "proposals"} for name in spec.outputs}
    with atomic_write(out) as partial, torch.no_grad():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The tracer warns of every size that it fixes.
            torch.onnx.export(
                deployed, (traced,), partial, dynamo=False, opset_version=_OPSET,
                input_names=["images"], output_names=spec.outputs, dynamic_axes=axes,
            )  # fmt: skip
        graph = onnx.load(partial, format="protobuf")
        onnx.helper.set_model_props(graph, _metadata(loaded, spec))
        onnx.save(graph, partial, format="protobuf")

        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        for images in checks if is_two_stage else [torch.cat(checks)]:
            found = list(map(torch.from_numpy, session.run(None, {"images": images.numpy()})))
            if not _agree(found, deployed(images), is_two_stage):
                raise RunError(
                    f"{out} was not kept, since onnxruntime's output differs from the source's."
                )
    shape = "×".join(map(str, [1 if is_two_stage else "N", *traced.shape[1:]]))
    return (
        f"onnxruntime agrees with the source. Input: images, {shape} RGB uint8. Output: "
        f"{' and '.join(spec.outputs)}. The metadata holds the classes and the preprocessing."
    )


def _sample_images() -> list[Image.Image]:
    """Generated scenes with noise added, so that no two boxes have the same score."""
    scenes, rng = generate_shapes(3, 1).train.images, np.random.default_rng(0)
    clean = [np.asarray(scenes.read(index, Size(1, 1))) for index in range(3)]
    return [
        Image.fromarray((each + rng.normal(0, 12, each.shape)).clip(0, 255).astype(np.uint8))
        for each in clean
    ]


def _metadata(loaded: LoadedModel[Any], spec: ExportSpec) -> dict[str, str]:
    pixels: dict[str, Any] = {"layout": "NHWC", "dtype": "uint8", "channels": "RGB"}
    pixels["interpolation"] = "bilinear, antialiased"
    if isinstance(pixel_range := loaded.config.data.pixel_range, tuple):
        pixels["pixel_range"] = pixel_range
    metadata = {"halfstep": __version__, "model": loaded.config.model.name, **spec.metadata}
    metadata |= {"classes": loaded.classes, "preprocessing": pixels | metadata["preprocessing"]}
    return {key: json.dumps(value) for key, value in metadata.items()}


def _agree(found: list[Tensor], expected: tuple[Tensor, ...], is_two_stage: bool) -> bool:
    if not is_two_stage:
        limits = (_BOX_TOLERANCE, _SCORE_TOLERANCE)[-len(found) :]
        pairs = zip(found, expected, limits, strict=True)
        return all(torch.allclose(a, b, rtol=1e-3, atol=limit) for a, b, limit in pairs)
    # The rows may come in another order, so each of ours is compared with the nearest of theirs.
    theirs, ours = (
        torch.cat([boxes[0].flatten(1) / _BOX_TOLERANCE, scores[0] / _SCORE_TOLERANCE], dim=1)
        for boxes, scores in (found, expected)
    )
    nearest = torch.cdist(ours[:_ROWS_COMPARED], theirs, p=torch.inf).amin(dim=1)
    return (nearest <= 1).float().mean().item() >= _MIN_FRACTION_AGREEING
