"""Exporting to ONNX: one trace, then optional changes to its graph, each checked by running it."""

import io
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import __version__
from halfstep.config.tools import ExportConfig
from halfstep.errors import InputError
from halfstep.export.onnx_checks import ExportCheck
from halfstep.export.sharing import describe_run
from halfstep.files import atomic_write
from halfstep.inference.onnx_files import RUN_KEY, as_opencv_blob, import_extra, open_session
from halfstep.tasks.base import ExportSpec, LoadedModel

_OPSET = 17


class _Deployed(nn.Module):
    """The exporter needs a module, which must own the weights that `spec.forward` uses."""

    def __init__(self, model: nn.Module, spec: ExportSpec) -> None:
        super().__init__()
        self.model, self.spec = model, spec

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        is_blob = images.is_floating_point()
        return self.spec.forward((255 * images).permute(0, 2, 3, 1) if is_blob else images)


def write_onnx(loaded: LoadedModel[Any], out: Path, config: ExportConfig) -> str:
    onnx, _ = import_extra("onnx"), import_extra("onnxruntime")
    from halfstep.export.onnx_half import halve  # These two import onnx.
    from halfstep.export.onnx_nms import NMS_INPUTS, append_nms

    spec, name = loaded.task.export_spec(loaded), loaded.config.model.name
    if config.nms and "postprocessing" not in spec.metadata:
        raise InputError(f"nms=true: model={name} is not a detector. Leave it out.")
    if config.opencv and spec.is_two_stage:
        raise InputError(f"opencv=true: OpenCV cannot run model={name}. Use onnxruntime for it.")
    check, is_half = ExportCheck(loaded, spec, out), config.precision == "fp16"
    example = as_opencv_blob(check.example) if config.opencv else check.example
    deployed = _Deployed(loaded.model, spec).eval()
    content = _trace(deployed, example, NMS_INPUTS if config.nms else spec.outputs)
    with atomic_write(out) as partial:
        if config.opencv:
            content = _with_constants_folded(content, partial)
        model = onnx.load_from_string(content)
        if is_half:
            # Names do not survive tracing, so one layer that needs fp32 keeps all the sums in it.
            in_fp32 = config.opencv or loaded.config.precision.keep_fp32 or check.overflows_fp16()
            halve(model.graph, computes_in_half=not in_fp32)
        check.same_outputs(model.SerializeToString(), is_half=is_half, in_opencv=config.opencv)
        if config.nms:
            without_nms = model.SerializeToString()
            append_nms(model, spec.metadata, len(loaded.classes))
            check.same_detections(model.SerializeToString(), without_nms)
        onnx.helper.set_model_props(model, _metadata(loaded, spec, config))
        partial.write_bytes(model.SerializeToString())

    batch = 1 if spec.is_two_stage or config.opencv else "N"
    shape = "×".join(map(str, [batch, *example.shape[1:]]))
    runtime, pixels = ("OpenCV", "fp32 in 0..1") if config.opencv else ("onnxruntime", "uint8")
    half = (
        f" It holds fp16 weights{', but computes in fp32' if in_fp32 else ''}." if is_half else ""
    )
    return (
        f"{runtime} agrees with the source.{half} Input: images, {shape} RGB {pixels}. Output: "
        f"{', '.join(each.name for each in model.graph.output)}. The metadata holds the classes "
        "and the preprocessing."
    )


@torch.no_grad()
def _trace(deployed: _Deployed, example: Tensor, outputs: list[str]) -> bytes:
    """The only use of torch's exporter. docs/onnx.md says why it is the TorchScript one."""
    axes = {name: {0: "batch"} for name in ("images", *outputs)}
    if deployed.spec.is_two_stage:
        axes = {name: {1: "proposals"} for name in outputs}
    file: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # The tracer warns of every size that it fixes.
        torch.onnx.export(
            deployed, (example,), file, dynamo=False, opset_version=_OPSET, input_names=["images"],
            output_names=outputs, dynamic_axes=axes,
        )  # fmt: skip
    return bytes(file.getvalue())


def _with_constants_folded(content: bytes, scratch: Path) -> bytes:
    """Grids and anchors become constants. OpenCV 4 cannot run the nodes that compute them."""
    runtime = import_extra("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_free_dimension_override_by_name("batch", 1)
    options.optimized_model_filepath = str(scratch)
    open_session(content, options)
    return scratch.read_bytes()


def _metadata(loaded: LoadedModel[Any], spec: ExportSpec, config: ExportConfig) -> dict[str, str]:
    pixels: dict[str, Any] = {"layout": "NHWC", "dtype": "uint8", "channels": "RGB"}
    if config.opencv:
        pixels |= {"layout": "NCHW", "dtype": "float32", "scale": 1 / 255}
    pixels["interpolation"] = "bilinear, antialiased"
    if isinstance(pixel_range := loaded.config.data.pixel_range, tuple):
        pixels["pixel_range"] = pixel_range
    metadata = {"halfstep": __version__, "model": loaded.config.model.name, **spec.metadata}
    metadata |= {"classes": loaded.classes, "preprocessing": pixels | metadata["preprocessing"]}
    metadata["precision"] = "fp16" if config.precision == "fp16" else "fp32"
    metadata[RUN_KEY] = describe_run(loaded)
    return {key: json.dumps(value) for key, value in metadata.items()}
