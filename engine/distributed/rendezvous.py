"""Giving each restart of a job its own namespace in torchrun's store.

torchrun keeps its store across restarts, with the dead processes' addresses in it. A process that
reads a stale address fails or hangs. The restart count cannot tell the attempts apart, since each
node counts only its own failures.
"""

import time
from uuid import uuid4

from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

_POLL_SECONDS = 0.01


def fresh_store(store: Store, rank: int, world_size: int) -> Store:
    """Return `store` under a new prefix, which the main process picks and sends to the others."""
    name = _ask_for_name(store, rank) if rank else _give_name(store, world_size)
    return PrefixStore(name, store)


def _ask_for_name(store: Store, rank: int) -> str:
    question = uuid4().hex  # Unique, so that no answer from an earlier attempt matches it.
    store.set(f"halfstep/question/{rank}", question)
    name = store.get(f"halfstep/answer/{question}").decode()
    store.set(f"{name}/heard/{rank}", "yes")
    return name


def _give_name(store: Store, world_size: int) -> str:
    name = f"halfstep/{uuid4().hex}"
    deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    waiting = list(range(1, world_size))
    while waiting := [rank for rank in waiting if not store.check([f"{name}/heard/{rank}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"process {waiting[0]} never joined")
        for rank in waiting:  # Reread each time, since the question may be a dead process's.
            store.set(f"halfstep/answer/{store.get(f'halfstep/question/{rank}').decode()}", name)
        time.sleep(_POLL_SECONDS)
    return name
