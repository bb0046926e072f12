"""Image classifiers."""

from halfstep.models.classifier.model import Classifier

__all__ = ["Classifier"]
