"""MoCo: self-supervised learning by momentum contrast."""

from halfstep.models.moco.model import Moco

__all__ = ["Moco"]
