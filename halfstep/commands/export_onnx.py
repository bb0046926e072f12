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
from halfstep.commands.inference import prepare_image
from halfstep.commands.trained import Trained
from halfstep.config.datasets import ImageData
from halfstep.data.image_files import Size
from halfstep.data.shapes import generate_shapes
from halfstep.errors import InputError, RunError
from halfstep.files import atomic_write
from halfstep.models.classifier.base import ImageClassifier
from halfstep.models.detector import Detector
from halfstep.models.faster_rcnn import FasterRcnn
from halfstep.models.moco import Moco

_OPSET = 17
_MAX_PIXELS_APART = 0.1
_MAX_SCORE_APART = 1e-3
_ROWS_COMPARED = 100
_MIN_SHARE_AGREEING = 0.9  # of Faster R-CNN's rows: rounding can flip a choice of proposal


class _Deployed(nn.Module):
    """From prepared pixels to what a user of the file wants, short of NMS."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.outputs = (
            ["boxes", "scores"]
            if isinstance(model, Detector)
            else ["features" if isinstance(model, Moco) else "scores"]
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if isinstance(self.model, Detector):
            return self.model.scored_boxes(self.model.forward_batch({"images": images}))
        if isinstance(self.model, Moco):
            return (self.model.query.features(images),)
        assert isinstance(self.model, ImageClassifier)
        return (self.model.logits(images).softmax(dim=1),)


def write_onnx(trained: Trained, out: Path) -> str:
    try:
        import onnx
        import onnxruntime
    except ImportError:
        raise InputError(
            "format=onnx needs two more packages: pip install onnx onnxruntime"
        ) from None

    deployed = _Deployed(trained.model).eval()
    is_two_stage = isinstance(trained.model, FasterRcnn)
    traced, *checks = (prepare_image(trained, image)["images"] for image in _sample_images())
    # Faster R-CNN takes one image at a time, and its number of proposals varies.
    axes = (
        {name: {1: "proposals"} for name in deployed.outputs}
        if is_two_stage
        else {name: {0: "batch"} for name in ("images", *deployed.outputs)}
    )
    with atomic_write(out) as partial, torch.no_grad():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The tracer warns of every size that it fixes.
            torch.onnx.export(
                deployed, (traced,), partial, dynamo=False, opset_version=_OPSET,
                input_names=["images"], output_names=deployed.outputs, dynamic_axes=axes,
            )  # fmt: skip
        graph = onnx.load(partial, format="protobuf")
        onnx.helper.set_model_props(
            graph, {key: json.dumps(value) for key, value in _metadata(trained).items()}
        )
        onnx.save(graph, partial, format="protobuf")

        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        for images in checks if is_two_stage else [torch.cat(checks)]:
            found = [
                torch.from_numpy(each) for each in session.run(None, {"images": images.numpy()})
            ]
            if not _agree(found, deployed(images), is_two_stage):
                raise RunError(
                    f"{out} was not kept, since onnxruntime's output differs from the source's."
                )
    shape = "×".join(map(str, [1 if is_two_stage else "N", *traced.shape[1:]]))
    return (
        f"onnxruntime agrees with the source. Input: images, {shape} RGB uint8. Output: "
        f"{' and '.join(deployed.outputs)}. The metadata holds the classes and the preprocessing."
    )


def _sample_images() -> list[Image.Image]:
    """Generated scenes under noise, so that no two cells tie."""
    scenes, rng = generate_shapes(3, 1).train.images, np.random.default_rng(0)
    clean = [np.asarray(scenes.read(index, Size(1, 1))) for index in range(3)]
    return [
        Image.fromarray((each + rng.normal(0, 12, each.shape)).clip(0, 255).astype(np.uint8))
        for each in clean
    ]


def _metadata(trained: Trained) -> dict[str, Any]:
    data, model = trained.config.data, trained.model
    preprocessing: dict[str, Any] = {"layout": "NHWC", "dtype": "uint8", "channels": "RGB"}
    preprocessing["interpolation"] = "bilinear, antialiased"
    metadata: dict[str, Any] = {
        "halfstep": __version__,
        "model": trained.config.model.name,
        "classes": trained.classes,
    }
    if isinstance(data, ImageData):
        size = trained.config.image_size
        preprocessing |= {
            "width": size,
            "height": size,
            "resize": "centre_crop",
            "centre_crop": data.centre_crop,
        }
    if isinstance(model, Detector):
        preprocessing |= {**vars(trained.canvas), "padding": int(trained.canvas.blank()[0, 0, 0])}
        metadata["postprocessing"] = {
            "nms_iou": model.nms_iou,
            "max_detections": model.max_detections,
        }
    return metadata | {"preprocessing": preprocessing}


def _agree(found: list[Tensor], expected: tuple[Tensor, ...], is_two_stage: bool) -> bool:
    if not is_two_stage:
        limits = (_MAX_PIXELS_APART, _MAX_SCORE_APART)[-len(found) :]
        pairs = zip(found, expected, limits, strict=True)
        return all(
            torch.allclose(ours, theirs, rtol=1e-3, atol=limit) for ours, theirs, limit in pairs
        )
    theirs, ours = (
        torch.cat([boxes[0].flatten(1) / _MAX_PIXELS_APART, scores[0] / _MAX_SCORE_APART], dim=1)
        for boxes, scores in (found, expected)
    )
    nearest = torch.cdist(ours[:_ROWS_COMPARED], theirs, p=torch.inf).amin(dim=1)
    return (nearest <= 1).float().mean().item() >= _MIN_SHARE_AGREEING
