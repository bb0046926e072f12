"""`train.py` with the narrowed models."""

import sys

from halfstep.cli import main
from halfstep.models.yolo.architectures import ARCHITECTURES
from tests.small_models import narrow_yolos

if __name__ == "__main__":
    ARCHITECTURES.update(narrow_yolos())
    sys.exit(main(["train", *sys.argv[1:]]))
