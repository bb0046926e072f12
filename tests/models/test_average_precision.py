import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from halfstep.data.dataset import CROWD, DIFFICULT, NORMAL, Objects, Split
from halfstep.data.shapes import CLASSES, generate_shapes
from halfstep.models.average_precision import average_precision
from halfstep.models.detector import Detections


def detections(boxes, scores, labels):
    return Detections(
        torch.tensor(boxes).reshape(-1, 4).float(),
        torch.tensor(scores),
        torch.tensor(labels).long(),
    )


def as_coco(rows, images):
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": label} for label in range(len(CLASSES))],
        "annotations": [
            {"id": number, "image_id": image, "category_id": label, "score": score, "iscrowd": 0}
            | {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
            for number, (image, (x0, y0, x1, y1), score, label) in enumerate(rows, start=1)
        ],
    }
    coco.createIndex()
    return coco


@pytest.mark.parametrize("seed", range(3))
def test_equals_pycocotools(seed):
    rng, split = np.random.default_rng(seed), generate_shapes(30, 1).train
    found, truths, guesses = {}, [], []
    for image in range(len(split)):
        boxes, labels, _ = split.objects(image)
        truths += [
            (image, box, 1, label) for box, label in zip(boxes.tolist(), labels, strict=True)
        ]
        picks = rng.integers(len(boxes), size=rng.integers(8))
        noisy_labels = np.where(rng.random(len(picks)) < 0.2, 0, labels[picks])
        noisy_boxes = boxes[picks] + rng.normal(0, 5, (len(picks), 4))
        found[image] = detections(noisy_boxes, rng.random(len(picks)).round(1), noisy_labels)
        guesses += [(image, *row) for row in zip(*(c.tolist() for c in found[image]), strict=True)]
    reference = COCOeval(as_coco(truths, len(split)), as_coco(guesses, len(split)), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()

    metrics, per_class, *_ = average_precision(split, CLASSES, found, 100)

    assert 0.1 < metrics["ap"] < 0.9
    assert [metrics["ap"], metrics["ap50"]] == pytest.approx(reference.stats[:2], abs=1e-9)
    expected = reference.eval["precision"][:, :, :, 0, -1].mean(axis=(0, 1))
    assert [per_class[name]["ap"] for name in CLASSES] == pytest.approx(expected, abs=1e-9)


EASY, HARD = [0, 0, 10, 10], [20, 20, 60, 60]


@pytest.mark.parametrize(
    ("found", "ap"),
    [
        (([EASY], [0.5], [0]), 1),
        (([HARD, EASY], [0.9, 0.5], [0, 0]), 1),
        (([[30, 30, 35, 35], EASY], [0.9, 0.5], [0, 0]), 0.5),  # Difficult is not a crowd.
        (([HARD, HARD, EASY], [0.9, 0.8, 0.5], [0, 0, 0]), 1),
        (([HARD], [0.9], [0]), 0),
        (([], [], []), 0),
    ],
)
@pytest.mark.parametrize("cap", [100, 300])
def test_difficult_objects_and_absent_classes_are_ignored(found, ap, cap):
    objects = Objects(np.float32([EASY, HARD]), np.array([0, 0]), np.uint8([NORMAL, DIFFICULT]))
    split = Split.gather(None, [(64, 64)], [objects])
    metrics, per_class, *_ = average_precision(
        split, ["seen", "absent"], {0: detections(*found)}, cap
    )
    assert metrics == pytest.approx({"ap": ap, "ap50": ap})
    assert list(per_class) == ["seen"]


def test_detections_inside_a_crowd_are_ignored():
    objects = Objects(np.float32([EASY, HARD]), np.array([0, 0]), np.uint8([NORMAL, CROWD]))
    found = detections([[30, 30, 35, 35], [40, 40, 45, 45], EASY], [0.9, 0.8, 0.5], [0, 0, 0])
    split = Split.gather(None, [(64, 64)], [objects])
    assert average_precision(split, ["a"], {0: found}, 100).metrics["ap"] == pytest.approx(1)
    assert split.targets(0).boxes.tolist() == [EASY]
