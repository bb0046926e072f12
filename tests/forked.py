"""Running a command in a real process and session of its own, forked so that it starts at once."""

import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from halfstep.cli import main
from tests.several_processes import FORK_SERVER
from tests.small_models import narrow_models
from tests.support import NARROW_CLI, Result


@contextmanager
def forked(function, *arguments):
    """Yields the process. It prints to `out.txt` and `err.txt`, and exits with what it returns."""
    process = FORK_SERVER.Process(target=_work, args=(Path.cwd(), function, arguments))
    process.start()
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()


def result_of(process, seconds=300):
    process.join(seconds)
    assert process.exitcode is not None, "The process hangs."
    return Result(process.exitcode, Path("out.txt").read_text(), Path("err.txt").read_text())


def run_forked(prepare, *arguments, status):
    """Call `prepare()` in the new process, and then run the command, which prints no traceback."""
    with forked(run_command, prepare, *arguments) as process:
        result = result_of(process)
    assert result.status == status, result.out + result.err
    assert "Traceback" not in result.out + result.err
    return result


def run_command(prepare, *arguments):
    if prepare:
        prepare()
    return main([str(argument) for argument in arguments])


def _work(folder, function, arguments):
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a real run
    os.chdir(folder)
    for number, name in ((1, "out.txt"), (2, "err.txt")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    for number in (signal.SIGHUP, signal.SIGUSR1):  # The tests may themselves run under nohup.
        signal.signal(number, signal.SIG_DFL)
    patch = pytest.MonkeyPatch()
    narrow_models(patch)
    patch.setattr("halfstep.children.COMMAND", NARROW_CLI)
    patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    status = function(*arguments)
    sys.stdout.flush()  # As Python does at its exit, where a failure changes the status.
    sys.exit(status)
