"""The processes of a data-parallel run. Alone, every operation here costs nothing."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed.rendezvous import rendezvous

from halfstep.engine.rendezvous import unused_part
from halfstep.errors import InputError, RunError, first_line

T = TypeVar("T")

_BUCKET_VALUES = 2**23


class ProcessLostError(RunError):
    """Unlike other errors, it may be seen by any one process."""


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    count: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Sum fp32 tensors over the processes, in place, a bucket at a time."""
        pending = []
        with _contact():
            for bucket in _buckets(tensors) if self.count > 1 else ():
                flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
                pending.append((bucket, flat, dist.all_reduce(flat, async_op=True)))
            for bucket, flat, work in pending:
                work.wait()
                pieces = flat.split([tensor.numel() for tensor in bucket])
                for tensor, piece in zip(bucket, pieces, strict=True):
                    tensor.copy_(piece.view(tensor.shape))

    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        with _contact():
            for tensor in tensors if self.count > 1 else ():
                dist.broadcast(received := tensor.contiguous(), 0)
                tensor.copy_(received)

    def largest(self, number: int) -> int:
        """Over the hosts' own connection, so that it does not wait for a GPU."""
        if self.count == 1:
            return number
        tensor = torch.tensor(number)
        with _contact():
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor)

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values = [value] * self.count
        if self.count > 1:
            with _contact():
                dist.all_gather_object(values, value)
        return values

    def from_main(self, action: Callable[[], T]) -> T:
        """Only the main process acts; all get its result, or its InputError."""
        outcome = [_outcome(action) if self.is_main else InputError()]  # which is replaced
        if self.count > 1:
            with _contact():
                dist.broadcast_object_list(outcome)
        return self._unless_failed(outcome[0], outcome)

    def together(self, action: Callable[[], T]) -> T:
        """All act. An InputError in any is raised in all, so that none is left waiting."""
        outcome = _outcome(action)
        return self._unless_failed(
            outcome, self.gather(outcome if isinstance(outcome, InputError) else None)
        )

    def _unless_failed(self, result: T | InputError, outcomes: Sequence[object]) -> T:
        for outcome in outcomes:
            if isinstance(outcome, InputError):
                outcome.is_shown = self.is_main
                raise outcome
        assert not isinstance(result, InputError)
        return result


ALONE = Processes()


def is_launched() -> bool:
    """Whether this is one of several processes that torchrun, or `devices=N`, has started."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


@contextmanager
def joined() -> Iterator[Processes]:
    if not is_launched():
        yield ALONE
        return
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    with _contact():
        store, rank, count = next(rendezvous("env://"))
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if has_nccl else "gloo",
            store=unused_part(store, rank, count),
            rank=rank,
            world_size=count,
        )
    processes = Processes(rank, count)
    if not processes.is_main:
        logging.getLogger("halfstep").setLevel(logging.ERROR)
    try:
        yield processes
    except RunError as error:
        error.is_shown = processes.is_main or isinstance(error, ProcessLostError)
        raise
    finally:
        dist.destroy_process_group()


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


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ProcessLostError(
            "Out of memory while exchanging gradients. Raise accumulation.steps."
        ) from None
    except RuntimeError as error:
        cause = re.sub(r"\[\S+:\d+\] ", "", first_line(error))  # less gloo's source lines
        raise ProcessLostError(
            f"Another process of this run has died, or cannot be reached ({cause[:160]}). "
            "Its own output says why. Start the run again with resume=."
        ) from None
