"""Adding up what a pass has seen, over its micro-batches and then over the processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from halfstep.engine.buffers import BufferSnapshot
from halfstep.engine.contract import Losses
from halfstep.engine.distributed.processes import Processes
from halfstep.shards import shard_start


@dataclass
class PassTotals:
    """One process's pass, still on the device."""

    sums: dict[str, Tensor] = field(default_factory=dict)
    count: Tensor | int = 0
    carried: list[Tensor] = field(default_factory=list)
    ran_out_of_memory: bool = False

    def add(self, losses: Losses) -> Tensor:
        """Returns the sum to back-propagate."""
        for name, term in losses.sums.items():
            value = term.detach().float()
            self.sums[name] = self.sums[name] + value if name in self.sums else value.clone()
        self.count = self.count + losses.averaged_over
        if losses.carry is not None:
            self.carried.append(losses.carry.detach())
        return reduce(torch.add, (term.float() for term in losses.sums.values()))


class Reducer:
    """A process with no samples, or no memory, still takes part in every exchange, with zeros."""

    def __init__(self, processes: Processes, buffers: BufferSnapshot, device: torch.device) -> None:
        self._processes, self._buffers, self._device = processes, buffers, device
        processes.connect(device)
        self._zero = torch.zeros((), device=device, dtype=torch.float32)
        self.names: list[str] = []
        self._carry_shape: tuple[int, ...] | None = None

    def agree_on_layout(self, tally: PassTotals) -> bool:
        """Learn the losses' names from any process that has seen them. False if none has yet."""
        if not self.names:
            own = (list(tally.sums), tuple(tally.carried[0].shape[1:]) if tally.carried else None)
            self.names, self._carry_shape = max(
                self._processes.all_gather(own), key=lambda each: len(each[0])
            )
        return bool(self.names)

    def totals(self, tally: PassTotals, *more: Tensor | float) -> Tensor:
        """The loss sums, their count, whether memory ran out, and `more`."""
        sums = (tally.sums.get(name, 0) for name in self.names)
        return self.stack(*sums, tally.count, tally.ran_out_of_memory, *more)

    def stack(self, *values: Tensor | float) -> Tensor:
        """Numbers are filled in on the device, since copying them there would sync."""
        return torch.stack([self._on_device(value) for value in values])

    def _on_device(self, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return value.float()
        return self._zero + value if value else self._zero

    def all_reduce_gradients(self, weights: Sequence[Tensor], *more: Tensor) -> None:
        if self._processes.world_size == 1:
            return
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        self._processes.all_reduce_sum([*(w.grad for w in weights if w.grad is not None), *more])

    def share(
        self, weights: Sequence[Tensor], totals: Tensor, tally: PassTotals, samples: int
    ) -> list[Tensor]:
        """One reduction for the gradients, `totals` and the buffers. Returns what all carried."""
        rank, count = self._processes.rank, self._processes.world_size
        if count == 1:
            return tally.carried
        carried = []
        if self._carry_shape is not None:
            carried = [torch.zeros(samples, *self._carry_shape, device=self._device)]
            if tally.carried and not tally.ran_out_of_memory:
                rows = slice(
                    shard_start(samples, rank, count), shard_start(samples, rank + 1, count)
                )
                carried[0][rows] = torch.cat(tally.carried)
        # Changes rather than values are averaged, so that an unchanged buffer stays exact.
        changes = self._buffers.changes(with_counters=rank == 0)
        self.all_reduce_gradients(weights, totals, *carried, *changes)
        self._buffers.apply_changes(changes, averaged_over=min(count, samples))
        return carried
