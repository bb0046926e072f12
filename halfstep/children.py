"""Running halfstep commands as child processes, which stop and die with their parent."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import IO, Any

COMMAND = [sys.executable, "-m", "halfstep"]
POLL_SECONDS = 0.05
# These make a run save and stop. A dropped ssh session sends SIGHUP, and schedulers SIGUSR1.
STOP_SIGNALS = [
    each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")
]
_IS_CHILD = "HALFSTEP_CHILD"


def start_child(
    arguments: Sequence[str], environment: Mapping[str, str], output: IO[Any] | None = None
) -> "subprocess.Popen[bytes]":
    """Start a child in its own session, so that Ctrl-C reaches it only through the parent."""
    return subprocess.Popen(
        [*COMMAND, *arguments],
        env={**os.environ, **environment, _IS_CHILD: "1"},
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )


def exit_with_parent() -> None:
    """Make a child exit when its parent does, even by a crash, which closes the child's stdin."""

    def wait_for_the_end() -> None:
        os.read(0, 1)
        os._exit(1)

    if os.environ.pop(_IS_CHILD, None):
        threading.Thread(target=wait_for_the_end, daemon=True).start()


def exit_status(child: "subprocess.Popen[bytes]") -> int:
    """Return a finished child's exit status as a shell would: 128 + N if signal N killed it."""
    if child.stdin:
        child.stdin.close()
    return child.returncode if child.returncode >= 0 else 128 - child.returncode
