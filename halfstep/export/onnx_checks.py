"""Running an ONNX export against its source, on generated images."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from halfstep.data.image_files import Size
from halfstep.data.shapes import generate_shapes
from halfstep.engine.precision import Precision
from halfstep.errors import InputError, RunError, first_line
from halfstep.inference.onnx_files import OnnxNetwork, as_opencv_blob, import_extra
from halfstep.inference.prediction import prepare_image
from halfstep.tasks.base import ExportSpec, LoadedModel
from halfstep.tasks.exported_models import ExportedDetector

_BOX_TOLERANCE = 0.1  # pixels
_SCORE_TOLERANCE = 1e-3
_HALF_SLACK = 30  # fp16 may be this many tolerances off.
_ROWS_COMPARED = 100
_MIN_FRACTION_AGREEING = 0.9  # Rounding can flip a choice of proposal, or of box to suppress.


class ExportCheck:
    def __init__(self, loaded: LoadedModel[Any], spec: ExportSpec, out: Path) -> None:
        self._loaded, self._spec, self._out = loaded, spec, out
        traced, *others = (prepare_image(loaded, image) for image in _sample_images())
        self.example = traced["images"]  # to trace with; the checks use other images
        self._batch = {key: torch.cat([each[key] for each in others]) for key in traced}

    @torch.no_grad()
    def overflows_fp16(self) -> bool:
        with Precision("fp16", torch.device("cpu")).autocast():
            return not all(each.isfinite().all() for each in self._spec.forward(self.example))

    @torch.no_grad()
    def same_outputs(self, content: bytes, *, is_half: bool, in_opencv: bool) -> None:
        spec, images, slack = self._spec, self._batch["images"], _HALF_SLACK if is_half else 1
        network = OnnxNetwork(content)
        for part in images.split(1) if spec.is_two_stage or in_opencv else [images]:
            found = self._in_opencv(content, part) if in_opencv else list(network(part).values())
            expected = spec.forward(part)
            if spec.is_two_stage:
                agrees = _rows_agree(*(_rows(b[0], s[0]) / slack for b, s in (found, expected)))
            else:
                limits = (_BOX_TOLERANCE, _SCORE_TOLERANCE)[-len(found) :]
                agrees = all(
                    a.shape == b.shape and torch.allclose(a, b, slack * 1e-3, slack * limit)
                    for a, b, limit in zip(found, expected, limits, strict=True)
                )
            if not agrees:
                raise self._not_kept("OpenCV" if in_opencv else "onnxruntime")

    def same_detections(self, with_nms: bytes, without_nms: bytes) -> None:
        """The graph's NMS against ours, from the same boxes and scores."""
        limits, images = self._spec.metadata["postprocessing"], self._batch["images"]
        ours = ExportedDetector(OnnxNetwork(without_nms), self._loaded.classes, **limits)
        theirs = ExportedDetector(OnnxNetwork(with_nms), ours.classes, **limits | {"nms_iou": 1})
        candidates = dict(zip(self._spec.outputs, ours.network(images).values(), strict=True))
        expected = ours.detections(candidates, self._batch, 0)
        for at, found in enumerate(theirs.predict(self._batch, 0)):
            scores, counts = candidates["scores"][at].unique(return_counts=True)
            is_untied = torch.isin(expected[at].scores, scores[counts == 1])  # Ties go either way.
            if not _rows_agree(_rows(*found), _rows(*expected[at])[is_untied]):
                raise self._not_kept("its NMS")

    def _in_opencv(self, content: bytes, images: Tensor) -> list[Tensor]:
        cv2 = import_extra("cv2", "opencv-python-headless")
        try:
            network = cv2.dnn.readNetFromONNX(np.frombuffer(content, np.uint8))
            network.setInput(as_opencv_blob(images).numpy())
            return list(map(torch.from_numpy, network.forward(self._spec.outputs)))
        except cv2.error as error:
            raise InputError(
                f"opencv=true: OpenCV cannot run this network ({first_line(error)}). Choose "
                "another backbone, or use onnxruntime."
            ) from None

    def _not_kept(self, culprit: str) -> RunError:
        return RunError(
            f"{self._out} was not kept, since {culprit}'s output differs from the source's."
        )


def _sample_images() -> list[Image.Image]:
    """Generated scenes with noise added, so that no two boxes have the same score."""
    scenes, rng = generate_shapes(3, 1).train.images, np.random.default_rng(0)
    clean = [np.asarray(scenes.read(index, Size(1, 1))) for index in range(3)]
    return [
        Image.fromarray((each + rng.normal(0, 12, each.shape)).clip(0, 255).astype(np.uint8))
        for each in clean
    ]


def _rows(boxes: Tensor, *scores: Tensor) -> Tensor:
    """One row per box, in units of the tolerances."""
    scaled = (each / _SCORE_TOLERANCE for each in scores)
    return torch.column_stack([boxes.flatten(1) / _BOX_TOLERANCE, *scaled])


def _rows_agree(found: Tensor, expected: Tensor) -> bool:
    """The rows may come in another order, so each of ours is compared with the nearest."""
    is_near = torch.cdist(expected[:_ROWS_COMPARED], found, p=torch.inf) <= 1
    return int(is_near.any(dim=1).sum()) >= _MIN_FRACTION_AGREEING * len(is_near)
