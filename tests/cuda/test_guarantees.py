"""Part of tests/guarantees, on the simulated CUDA device. `make gpu-check ARGS=--simulate` has all.

test_commands.py covers exact resumes.
"""

import pytest

from tests.simulated_cuda import simulate
from tests.support import REPOSITORY

SELECTIONS = {
    "test_accumulation_is_exact.py": "7-3 and (yolov3_tiny or ssd or classifier or moco)",
    "test_overflow_leaves_no_trace.py": (
        "(forward and fp16 and (ssd or moco)) or (classifier and (adamw or backward))"
    ),
    "test_geometry_stays_fp32.py": "convolutions_are_half and fp16",
}


@pytest.mark.parametrize("file", SELECTIONS)
def test_a_guarantee_holds(file, tmp_path):
    tests = [str(REPOSITORY / "tests" / "guarantees" / file), "-k", SELECTIONS[file]]
    options = ["--device=cuda", f"--basetemp={tmp_path / 'tests'}", "-p", "no:cacheprovider"]
    assert simulate(pytest.main, [*tests, *options, "-q", "--tb=short"]) == pytest.ExitCode.OK
