"""Comparing an export with its source."""

from pathlib import Path
from typing import Any

import torch

from halfstep.errors import RunError


def check_read_back(out: Path, found: Any, expected: Any, *, rtol: float, atol: float) -> None:
    try:
        torch.testing.assert_close(found, expected, rtol=rtol, atol=atol)
    except AssertionError as difference:
        raise RunError(
            f"{out} was not kept, since it does not match its source:\n{difference}"
        ) from None
