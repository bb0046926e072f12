"""The single-shot multibox detector."""

from halfstep.models.ssd.model import Ssd

__all__ = ["Ssd"]
