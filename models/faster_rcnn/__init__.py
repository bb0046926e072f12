"""Faster R-CNN with a feature pyramid, on torchvision's parts."""

from halfstep.models.faster_rcnn.model import FasterRcnn

__all__ = ["FasterRcnn"]
