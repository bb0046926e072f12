"""Faster R-CNN with a feature pyramid, built from torchvision's components."""

from halfstep.models.faster_rcnn.model import FasterRcnn

__all__ = ["FasterRcnn"]
