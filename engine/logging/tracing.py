"""Recording a few updates with PyTorch's profiler."""

import os
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import islice
from pathlib import Path

import torch

from halfstep.engine.contract import Batch

_SKIPPED_STEPS, _TRACED_STEPS = 3, 3  # The first steps allocate, autotune and compile.


def traced(
    batches_for: Callable[[range], Generator[Batch, None, None]], file: Path, steps: range
) -> Generator[Batch, None, None]:
    """Yield the batches unchanged, and write a trace of the updates on a few of them to `file`."""
    with closing(batches_for(steps)) as batches:
        yield from islice(batches, min(_SKIPPED_STEPS, max(0, len(steps) - _TRACED_STEPS)))
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Its logs would break the progress bar.
        profiler = torch.profiler.profile()
        try:
            with warnings.catch_warnings(action="ignore"), profiler:
                yield from islice(batches, _TRACED_STEPS)
        finally:
            profiler.export_chrome_trace(str(file))
        yield from batches
