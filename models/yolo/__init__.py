"""YOLOv3 on darknet's networks."""

from halfstep.models.yolo.model import Yolo

__all__ = ["Yolo"]
