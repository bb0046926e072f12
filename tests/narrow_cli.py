"""`python -m halfstep` with the narrowed models, in the processes that it starts too."""

import gc
import sys

if __name__ == "__main__":
    gc.disable()  # Importing torch makes many objects and no garbage.
    import pytest

    from halfstep import children
    from halfstep.cli import main
    from tests.small_models import narrow_models
    from tests.support import NARROW_CLI

    gc.freeze()
    gc.enable()
    narrow_models(pytest.MonkeyPatch())
    children.COMMAND = NARROW_CLI
    sys.exit(main())
