"""`devices=N`: starting one process a device on this machine, as torchrun would."""

import os
import socket
import time
from collections.abc import Sequence

import torch

from halfstep.children import POLL_SECONDS, exit_status, start_child
from halfstep.engine.device import check_enough_gpus
from halfstep.engine.signals import StopRequest, refuse_on_windows
from halfstep.errors import RunError

_LOOPBACK = "127.0.0.1"
_SECONDS_TO_FOLLOW = 60  # for the others to save and leave, once one has failed


def check_launch(devices: int, device: str) -> None:
    refuse_on_windows(f"devices={devices}", "Use devices=1")
    check_enough_gpus(device, devices)


def launch(arguments: Sequence[str], devices: int, device: str) -> int:
    """Returns the main process's exit status, unless another's is the cause."""
    check_launch(devices, device)
    with socket.socket() as finder:
        finder.bind((_LOOPBACK, 0))
        port = finder.getsockname()[1]
    threads = os.environ.get("OMP_NUM_THREADS", max(1, torch.get_num_threads() // devices))
    shared = {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": port,
        "WORLD_SIZE": devices,
        "OMP_NUM_THREADS": threads,
    }
    with StopRequest() as stop:
        children = [
            start_child(
                arguments,
                {
                    key: str(value)
                    for key, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()
                },
            )
            for rank in range(devices)
        ]
        deadline, is_forwarded = float("inf"), False
        while None in (statuses := [child.poll() for child in children]):
            if stop.signal and not is_forwarded:
                is_forwarded = True
                for child in children:
                    child.send_signal(stop.signal)
            if any(status and not stop.signal for status in statuses):
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_FOLLOW)
            for child in children if time.monotonic() > deadline else ():
                child.kill()
            time.sleep(POLL_SECONDS)
    results = [exit_status(child) for child in children]
    if not stop.signal and (
        killed := [rank for rank, each in enumerate(statuses) if each and each < 0]
    ):
        raise RunError(
            f"Process {killed[0]} was killed, perhaps for memory. Continue the run with resume=."
        )
    return 2 if 2 in results else results[0] or max(results)
