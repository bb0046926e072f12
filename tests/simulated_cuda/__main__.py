"""Run a program on the simulated device: python -m tests.simulated_cuda (SCRIPT | -m MODULE) ..."""

import runpy
import sys

from tests.simulated_cuda import counts, install, memory, why_unsupported

if __name__ == "__main__":
    if sys.argv[1:] in ([], ["-m"]):
        sys.exit(__doc__)
    if reason := why_unsupported():
        sys.exit(reason)
    install()
    try:
        if sys.argv[1] == "-m":
            del sys.argv[:2]
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            del sys.argv[0]
            runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        peak = f"The simulated device held at most {memory.peak / 2**20:,.1f} MiB."
        print("", peak, counts.describe(), sep="\n", file=sys.stderr)
