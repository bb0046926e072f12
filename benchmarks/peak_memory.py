"""Run a command, and write its seconds, its peak GiB and whether it ran out of time to a file.

peak_memory.py FILE (SECONDS | null) COMMAND...
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    start = time.perf_counter()
    try:
        status = subprocess.run(sys.argv[3:], timeout=json.loads(sys.argv[2])).returncode
        ran_out_of_time = False
    except subprocess.TimeoutExpired:
        status, ran_out_of_time = 1, True
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2 ** (
        30 if sys.platform == "darwin" else 20
    )
    Path(sys.argv[1]).write_text(json.dumps([time.perf_counter() - start, peak, ran_out_of_time]))
    sys.exit(status)
