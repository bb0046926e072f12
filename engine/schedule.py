"""The learning rate, as a function of the step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Schedule:
    name: Literal["cosine", "linear", "step", "constant"]
    total_steps: int
    warmup_steps: int = 0
    final_factor: float = 0
    milestones: Sequence[float] = ()  # as fractions of the run
    gamma: float = 0.1

    def factor(self, step: int) -> float:
        """Return the fraction of the peak learning rate to use at this 0-based step."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        progress = (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
        match self.name:
            case "cosine":
                remaining = (1 + math.cos(math.pi * progress)) / 2
            case "linear":
                remaining = 1 - progress
            case "step":
                passed = sum(step >= round(each * self.total_steps) for each in self.milestones)
                return self.gamma**passed
            case "constant":
                return 1.0
        return self.final_factor + (1 - self.final_factor) * remaining
