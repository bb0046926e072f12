"""A simulated CUDA device, on which whole commands run without a GPU. See docs/testing.md.

Installing it changes torch for good, so a test hands a module-level function to `simulate`, which
calls it in a process of its own. There `device=cuda` works, and the models are narrowed:

    def train_in_little_memory():
        with memory.capped(memory.used + 2**20):
            return main(["train", *TINY_RUN, "device=cuda"]), counts.updates

    def test_it(tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        status, updates = simulate(train_in_little_memory)

`memory` and `counts` describe the device of the process that reads them.
"""

from tests.simulated_cuda.counting import counts
from tests.simulated_cuda.device_memory import OUT_OF_MEMORY_ERRORS, memory
from tests.simulated_cuda.process import install, simulate, skip_if_unsupported, why_unsupported

__all__ = [
    "OUT_OF_MEMORY_ERRORS",
    "counts",
    "install",
    "memory",
    "simulate",
    "skip_if_unsupported",
    "why_unsupported",
]
