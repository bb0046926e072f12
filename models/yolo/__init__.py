"""YOLOv3, built from darknet's layers."""

from halfstep.models.yolo.model import Yolo

__all__ = ["Yolo"]
