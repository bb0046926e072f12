"""SGD and AdamW on fused kernels, with every rate a function of the step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from halfstep.engine.freezing import Freezer, Release
from halfstep.engine.schedule import Schedule


@dataclass(frozen=True)
class OptimizerSettings:
    name: Literal["sgd", "adamw"]
    lr: float
    weight_decay: float = 0
    momentum: float = 0.9  # AdamW's first beta too
    nesterov: bool = False
    beta2: float = 0.999


class Optimizer:
    """Holds every weight from the start, frozen or not, and saves its state by weights' names."""

    def __init__(
        self, model: nn.Module, settings: OptimizerSettings, schedule: Schedule, freezer: Freezer
    ) -> None:
        self._settings = settings
        self._schedule = schedule
        self._freezer = freezer
        self._weights = {name: model.get_parameter(name) for name in freezer.releases}
        members: dict[tuple[Release, bool], list[nn.Parameter]] = {}
        for name, weight in self._weights.items():
            decays = weight.ndim > 1  # kernels, but no biases or norm weights
            members.setdefault((freezer.releases[name], decays), []).append(weight)
        groups = [
            {"params": weights, "release": release, "weight_decay": settings.weight_decay * decays}
            for (release, decays), weights in members.items()
        ]
        self._inner: torch.optim.Optimizer
        if settings.name == "sgd":
            nesterov = settings.nesterov and settings.momentum > 0
            self._inner = torch.optim.SGD(
                groups, settings.lr, settings.momentum, nesterov=nesterov, fused=True
            )
        else:
            betas = (settings.momentum, settings.beta2)
            self._inner = torch.optim.AdamW(groups, settings.lr, betas, fused=True)

    def lr(self, step: int) -> float:
        return self._settings.lr * self._schedule.factor(step)

    def allocate(self, weights: Sequence[Tensor]) -> None:
        """Create state before it is needed, so that a commit cannot run out of memory halfway."""
        for weight in weights:
            if self._inner.state.get(weight):
                continue
            if self._settings.name == "sgd":
                state = {"momentum_buffer": torch.zeros_like(weight)}
            else:
                state = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                state["step"] = torch.zeros((), device=weight.device)
            self._inner.state[weight] = state

    def step(self, step: int) -> None:
        lr = self.lr(step)
        for group in self._inner.param_groups:
            group["lr"] = lr * self._freezer.lr_factor(group["release"], step)
        self._inner.step()

    def state_dict(self) -> dict[str, Any]:
        states = {name: self._inner.state.get(weight) for name, weight in self._weights.items()}
        return {name: dict(state) for name, state in states.items() if state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, saved in state.items():
            weight = self._weights[name]
            self.allocate([weight])
            # Copied in, since fused kernels assume that state is laid out as its weight is.
            for key, tensor in self._inner.state[weight].items():
                tensor.copy_(saved[key])
