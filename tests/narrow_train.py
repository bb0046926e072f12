"""`train.py` with the narrowed models."""

import sys

import pytest

from halfstep.cli import main
from tests.small_models import narrow_models

if __name__ == "__main__":
    narrow_models(pytest.MonkeyPatch())
    sys.exit(main(["train", *sys.argv[1:]]))
