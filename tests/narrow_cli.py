"""`python -m halfstep` with the narrowed models, in the processes that it starts too."""

import sys

import pytest

from halfstep import children
from halfstep.cli import main
from tests.small_models import narrow_models
from tests.support import NARROW_CLI

if __name__ == "__main__":
    narrow_models(pytest.MonkeyPatch())
    children.COMMAND = NARROW_CLI
    sys.exit(main())
