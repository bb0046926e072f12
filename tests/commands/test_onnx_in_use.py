"""An export, used as its metadata and the manual say, gives what `predict` gives."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torchvision.ops import batched_nms

import halfstep as api
from tests.small_models import FAMILIES
from tests.support import write_voc


def detect_with_onnx(session, file, min_score):
    """(K, 6): each box in the image's pixels, its score and its class."""
    metadata = {
        key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()
    }
    before, after, image = metadata["preprocessing"], metadata["postprocessing"], Image.open(file)
    size, extent = np.array(image.size), np.array([before["width"], before["height"]])
    fitted = (size * (extent / size).min()).round().astype(int)
    canvas, start = (
        Image.new("RGB", tuple(extent), (before["padding"],) * 3),
        (extent - fitted) // 2,
    )
    image.draft(None, tuple(fitted))
    canvas.paste(image.resize(tuple(fitted), Image.Resampling.BILINEAR), tuple(start))
    boxes, scores = (each[0] for each in session.run(None, {"images": np.asarray(canvas)[None]}))
    boxes = ((boxes - np.tile(start, 2)) * np.tile(size / fitted, 2)).clip(0, np.tile(size, 2))
    rows, labels = np.nonzero(
        (scores >= min_score) & (boxes[..., 2:] > boxes[..., :2]).all(axis=-1)
    )
    found = torch.tensor(np.c_[boxes[rows, labels % boxes.shape[1]], scores[rows, labels], labels])
    return found[
        batched_nms(found[:, :4], found[:, 4], found[:, 5], after["nms_iou"])[
            : after["max_detections"]
        ]
    ]


def differences(run, export, files, min_score):
    """The largest in pixels and in score, from each of ours to the nearest exported detection."""
    predictor, session = api.load(run, "device=cpu"), onnxruntime.InferenceSession(export)
    apart = []
    for file, predictions in zip(files, predictor.predict(files, min_score=min_score), strict=True):
        theirs = detect_with_onnx(session, file, min_score)
        assert len(theirs) == len(predictions)
        for label, score, box in predictions:
            errors = (theirs - torch.tensor([*box, score, predictor.classes.index(label)])).abs()
            nearest = errors[errors.sum(dim=1).argmin()]
            apart.append([nearest[:4].max(), nearest[4:].max()])
    return np.max(apart, axis=0)


@pytest.mark.parametrize("family", ["yolov3_tiny", "ssd", "faster_rcnn"])
def test_detections_match(halfstep, family):
    halfstep.train(
        *FAMILIES[family],
        f"data.root={write_voc('voc')}",
        "run_dir=run",
        "model.max_detections=3",
        "optimizer.lr=0.01",
    )
    halfstep("export", "weights=run", "format=onnx", "out=net.onnx")
    pixels, score = differences("run", "net.onnx", sorted(Path("voc/JPEGImages").iterdir())[:3], 0)
    assert pixels < 0.1
    assert score < 1e-3
