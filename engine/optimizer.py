"""SGD and AdamW on fused kernels, with learning rates that depend only on the step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from halfstep.engine.freezing import Freezer, Unfreeze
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
    """Holds every weight from the start, frozen or not, and saves its state by weight name."""

    def __init__(
        self, model: nn.Module, settings: OptimizerSettings, schedule: Schedule, freezer: Freezer
    ) -> None:
        self._settings = settings
        self._schedule = schedule
        self._freezer = freezer
        self._weights = {name: model.get_parameter(name) for name in freezer.unfreezes}
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        self._groups: dict[tuple[Unfreeze, bool], list[Tensor]] = {}
        for name, weight in self._weights.items():
            decays = weight.ndim > 1  # Biases and norm weights get no weight decay.
            self._groups.setdefault((freezer.unfreezes[name], decays), []).append(weight)

    def lr(self, step: int) -> float:
        return self._settings.lr * self._schedule.factor(step)

    def allocate(self, weights: Sequence[Tensor]) -> None:
        """Create state before it is needed, so that a commit cannot run out of memory halfway."""
        for weight in weights:
            if weight in self._state:
                continue
            if self._settings.name == "sgd":
                state = {"momentum_buffer": torch.zeros_like(weight)}
            else:
                state = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                state["step"] = torch.zeros((), device=weight.device)
            self._state[weight] = state

    @torch.no_grad()
    def step(self, step: int) -> None:
        """Update the weights with torch.optim's functions, since its classes add much overhead."""
        settings = self._settings
        for (unfreeze, decays), members in self._groups.items():
            weights = [weight for weight in members if weight.grad is not None]
            gradients = [weight.grad for weight in members if weight.grad is not None]
            states = [self._state[weight] for weight in weights]
            if not weights:
                continue
            lr = self.lr(step) * self._freezer.lr_factor(unfreeze, step)
            decay = settings.weight_decay if decays else 0.0
            options: dict[str, Any] = {"weight_decay": decay, "maximize": False, "fused": True}
            if settings.name == "sgd":
                momenta: list[Tensor | None] = [state["momentum_buffer"] for state in states]
                nesterov = settings.nesterov and settings.momentum > 0
                options |= {"momentum": settings.momentum, "dampening": 0, "nesterov": nesterov}
                sgd(weights, gradients, momenta, lr=lr, **options)
            else:
                means, squares, counts = (
                    [state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step")
                )
                options |= {"beta1": settings.momentum, "beta2": settings.beta2, "amsgrad": False}
                adamw(weights, gradients, means, squares, [], counts, lr=lr, eps=1e-8, **options)

    def state_dict(self) -> dict[str, Any]:
        states = {name: self._state.get(weight) for name, weight in self._weights.items()}
        return {name: dict(state) for name, state in states.items() if state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, saved in state.items():
            weight = self._weights[name]
            self.allocate([weight])
            # Copy in place, since fused kernels need the state in its weight's memory format.
            for key, tensor in self._state[weight].items():
                tensor.copy_(saved[key])
