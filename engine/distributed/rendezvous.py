"""Meeting in a store that earlier processes of the same job have used.

torchrun keeps its store across restarts, with the dead processes' addresses in it, and a process
that reads one before it is replaced fails or hangs. The restart count cannot tell the attempts
apart, since each node counts only its own failures.
"""

import time
from uuid import uuid4

from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

_POLL_SECONDS = 0.01


def fresh_store(store: Store, rank: int, count: int) -> Store:
    """A part of `store` under a new name, which the main process gives to all the others."""
    name = _ask_for_name(store, rank) if rank else _give_name(store, count)
    return PrefixStore(name, store)


def _ask_for_name(store: Store, rank: int) -> str:
    question = uuid4().hex  # so that no earlier answer fits it
    store.set(f"halfstep/question/{rank}", question)
    name = store.get(f"halfstep/answer/{question}").decode()
    store.set(f"{name}/heard/{rank}", "yes")
    return name


def _give_name(store: Store, count: int) -> str:
    name = f"halfstep/{uuid4().hex}"
    deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    waiting = list(range(1, count))
    while waiting := [rank for rank in waiting if not store.check([f"{name}/heard/{rank}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"process {waiting[0]} never joined")
        for rank in waiting:  # The question may be a dead process's, so it is read again.
            store.set(f"halfstep/answer/{store.get(f'halfstep/question/{rank}').decode()}", name)
        time.sleep(_POLL_SECONDS)
    return name
