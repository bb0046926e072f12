"""The processes of a data-parallel run. Alone, every operation here costs nothing.

The hosts talk over gloo, which raises as soon as a peer leaves. The GPUs talk over NCCL, which
would wait for that peer where no signal handler can run. So no process enters an NCCL collective
until all have confirmed over gloo that they are about to.
"""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed.rendezvous import rendezvous

from halfstep.engine.distributed.rendezvous import fresh_store
from halfstep.errors import InputError, RunError, first_line
from halfstep.terminal import show_error

T = TypeVar("T")

_BUCKET_VALUES = 2**23
_DEVICE_BACKENDS = {"cuda": "nccl"}
_HOST_TIMEOUT = timedelta(minutes=30)  # A peer may be indexing a large dataset, or compiling.
_DEVICE_TIMEOUT = timedelta(minutes=5)  # Every peer has already confirmed that it takes part.
_FAILURE_KEY = "failure"


class ProcessLostError(RunError):
    """An exchange with the other processes has failed."""


class SharedError(RunError):
    """Every process raises it at the same point, so only the main one shows it."""


@dataclass
class _Links:
    store: dist.Store | None = None  # type: ignore[name-defined]
    device_group: dist.ProcessGroup | None = None


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    world_size: int = 1
    _links: _Links = field(default_factory=_Links, compare=False, repr=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def connect(self, device: torch.device) -> None:
        """Create the GPUs' communicator now, since its buffers may not fit at peak memory."""
        backend = _DEVICE_BACKENDS.get(device.type)
        is_needed = self.world_size > 1 and self._links.device_group is None
        if is_needed and backend and dist.is_backend_available(backend):
            with self._contact():
                group: Any = dist.new_group(backend=backend, timeout=_DEVICE_TIMEOUT)
            self._links.device_group = group
            # NCCL picks its algorithm by the message's size, and sets each up at its first use.
            self.all_reduce_sum([torch.zeros(size, device=device) for size in (_BUCKET_VALUES, 1)])

    def all_reduce_sum(self, tensors: Sequence[Tensor]) -> None:
        """Sum fp32 tensors over the processes, in place, a bucket at a time."""
        if self.world_size == 1:
            return
        group, buckets = self._links.device_group, list(_buckets(tensors))
        try:
            flats = [torch.cat([tensor.reshape(-1) for tensor in bucket]) for bucket in buckets]
        except torch.OutOfMemoryError:
            raise ProcessLostError(
                "Out of memory while exchanging gradients. Raise accumulation.steps."
            ) from None
        if group is not None:
            self.all_reduce_max(
                0
            )  # the confirmation; nothing that can fail in one process may follow it
        with self._contact():
            works = [dist.all_reduce(flat, group=group, async_op=True) for flat in flats]
            for bucket, flat, work in zip(buckets, flats, works, strict=True):
                work.wait()
                pieces = flat.split([tensor.numel() for tensor in bucket])
                for tensor, piece in zip(bucket, pieces, strict=True):
                    tensor.copy_(piece.view(tensor.shape))

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        with self._contact():
            for tensor in tensors if self.world_size > 1 else ():
                dist.broadcast(received := tensor.cpu().contiguous(), 0)
                tensor.copy_(received)

    def all_reduce_max(self, number: int) -> int:
        """Over the hosts' own connection, so that it does not wait for a GPU."""
        if self.world_size == 1:
            return number
        tensor = torch.tensor(number)
        with self._contact():
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor)

    def all_gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            with self._contact():
                dist.all_gather_object(values, value)
        return values

    def gather_to_main(self, value: T) -> list[T]:
        """Every process's value, by rank, in the main process; an empty list in the others."""
        values = [value] * self.world_size if self.is_main else []
        if self.world_size > 1:
            with self._contact():
                dist.gather_object(value, values if self.is_main else None)
        return values

    def run_on_main(self, action: Callable[[], T]) -> T:
        """Only the main process acts; all get its result, or its InputError."""
        outcome = [_outcome(action) if self.is_main else InputError()]  # which is replaced
        if self.world_size > 1:
            with self._contact():
                dist.broadcast_object_list(outcome)
        return self._unless_failed(outcome[0], outcome)

    def run_on_all(self, action: Callable[[], T]) -> T:
        """All act. An InputError in any is raised in all, so that none is left waiting."""
        outcome = _outcome(action)
        return self._unless_failed(
            outcome, self.all_gather(outcome if isinstance(outcome, InputError) else None)
        )

    def _unless_failed(self, result: T | InputError, outcomes: Sequence[object]) -> T:
        for outcome in outcomes:
            if isinstance(outcome, InputError):
                outcome.is_shown = self.is_main
                raise outcome
        assert not isinstance(result, InputError)
        return result

    @contextmanager
    def _contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = re.sub(r"\[\S+:\d+\] ", "", first_line(error))  # less gloo's source lines
            raise ProcessLostError(
                self._reported_failure()
                or f"Another process of this run has died, or cannot be reached ({cause[:160]}). "
                "Its own output says why. Start the run again with resume=."
            ) from None

    def _reported_failure(self) -> str | None:
        """Only the main process asks, since it keeps the run's record and may host the store."""
        store = self._links.store
        with suppress(RuntimeError):
            if self.is_main and store is not None and store.check([_FAILURE_KEY]):
                return str(store.get(_FAILURE_KEY).decode())
        return None

    def _report_failure(self, error: Exception) -> None:
        """Print the error before the teardown, which may block, and leave it for the main one."""
        if isinstance(error, InputError | RunError):
            message = str(error)
            if error.is_shown and (self.is_main or not isinstance(error, SharedError)):
                show_error(message)
            error.is_shown = False
        else:
            message = f"{type(error).__name__}: {first_line(error)}"
            show_error(f"Process {self.rank} failed: {message}")  # Its traceback follows.
        if not self.is_main and self._links.store is not None:
            report = f"Process {self.rank} failed: {message}".encode(errors="backslashreplace")
            with suppress(RuntimeError):  # The store may have gone with the main process.
                self._links.store.compare_set(_FAILURE_KEY, "", report)  # The first one stays.


SINGLE_PROCESS = Processes()


def is_launched() -> bool:
    """Whether this is one of several processes that torchrun, or `devices=N`, has started."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


@contextmanager
def process_group() -> Iterator[Processes]:
    if not is_launched():
        yield SINGLE_PROCESS
        return
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    with SINGLE_PROCESS._contact():
        store, rank, count = next(rendezvous("env://"))
        store = fresh_store(store, rank, count)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if has_nccl else "gloo",
            store=store,
            rank=rank,
            world_size=count,
            timeout=_HOST_TIMEOUT,
        )
    links = _Links(store)
    processes = Processes(rank, count, links)
    if not processes.is_main:
        logging.getLogger("halfstep").setLevel(logging.ERROR)
    try:
        yield processes
    except BaseException as error:
        if isinstance(error, Exception):
            processes._report_failure(error)
        if links.device_group is not None:  # An orderly shutdown would wait for the other GPUs.
            dist.distributed_c10d._abort_process_group(links.device_group)
        raise
    finally:
        links.store = links.device_group = None
        dist.destroy_process_group()  # This closes the gloo connections, which wakes the others.


def _outcome(action: Callable[[], T]) -> T | InputError:
    try:
        return action()
    except InputError as error:
        return error


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    values = 0
    for place, tensor in enumerate(tensors, start=1):
        bucket.append(tensor)
        values += tensor.numel()
        if values >= _BUCKET_VALUES or place == len(tensors):
            yield bucket
            bucket, values = [], 0
