"""From each built-in task's evaluation outputs to the labels that look wrong.

`labels` gives the model's label for each of the dataset's classes, or -1.
"""

from typing import Any

import numpy as np
import torch

from halfstep.data.dataset import ImageSplit, Split
from halfstep.models.average_precision import detections_by_image
from halfstep.models.box_matching import Ints
from halfstep.models.label_issues import Found, LabelIssue, box_issues, class_issues
from halfstep.tasks.own_evaluation import built_in_outputs


def issues_from_detections(
    split: Split, labels: Ints, model_classes: int, outputs: list[Any]
) -> list[LabelIssue]:
    """A detection of a class that the dataset does not have is no missing label."""
    found, in_dataset = {}, _inverse(labels, model_classes)
    for image, (boxes, scores, classes) in detections_by_image(built_in_outputs(outputs)).items():
        columns = boxes.double().numpy(), scores.double().numpy(), in_dataset[classes.numpy()]
        found[image] = Found(*(each[columns[2] >= 0] for each in columns))
    return box_issues(split, found, labels >= 0)


def issues_from_classes(
    split: ImageSplit, labels: Ints, model_classes: int, outputs: list[Any]
) -> list[LabelIssue]:
    *columns, _loss_sums = zip(*built_in_outputs(outputs), strict=True)
    images, _, classes, scores = (torch.cat(each).numpy() for each in columns)
    in_dataset = _inverse(labels, model_classes)
    return class_issues(images, split.labels[images], in_dataset[classes], scores)


def _inverse(labels: Ints, model_classes: int) -> Ints:
    """The dataset's label for each of the model's classes, or -1."""
    inverse = np.full(model_classes, -1)
    inverse[labels[labels >= 0]] = np.flatnonzero(labels >= 0)
    return inverse
