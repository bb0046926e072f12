"""SGD and AdamW on fused kernels, with learning rates that depend only on the step."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from halfstep.engine.contract import Model
from halfstep.engine.freezing import Freezer
from halfstep.engine.param_groups import ParamGroup, group_weights
from halfstep.engine.schedule import AnySchedule


@dataclass(frozen=True)
class OptimizerSettings:
    name: Literal["sgd", "adamw"]
    lr: float
    weight_decay: float = 0
    momentum: float = 0.9  # AdamW's first beta too
    nesterov: bool = False
    beta2: float = 0.999
    eps: float = 1e-8


class Optimizer:
    """Holds every weight from the start, frozen or not, and saves its state by weight name."""

    undoes_failed_steps = False  # A fused step allocates nothing, so only a dead GPU fails it.
    notes: Sequence[str] = ()  # for the start-up summary

    def __init__(
        self,
        model: Model,
        settings: OptimizerSettings,
        schedule: AnySchedule,
        freezer: Freezer,
        groups: Mapping[ParamGroup, Sequence[str]] | None = None,
    ) -> None:
        self._settings = settings
        self._schedule = schedule
        self._freezer = freezer
        self.groups = group_weights(model, freezer) if groups is None else groups
        self._weights: dict[str, Tensor] = {
            name: model.get_parameter(name) for name in freezer.unfreezes
        }
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        self._members = {
            group: [self._weights[name] for name in names] for group, names in self.groups.items()
        }

    def lr(self, step: int) -> float:
        return self._settings.lr * self._schedule.factor(step)

    def _rates(self, step: int) -> dict[ParamGroup, float]:
        lr, warm_up = self.lr(step), self._freezer.lr_factor
        return {each: lr * warm_up(each.unfreeze, step) * each.lr_factor for each in self.groups}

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
        settings, rates = self._settings, self._rates(step)
        for group, members in self._members.items():
            weights = [weight for weight in members if weight.grad is not None]
            gradients = [weight.grad for weight in members if weight.grad is not None]
            states = [self._state[weight] for weight in weights]
            if not weights:
                continue
            weights, gradients = _in_memory_order(weights), _in_memory_order(gradients)
            lr = rates[group]
            decay = settings.weight_decay if group.weight_decay is None else group.weight_decay
            options: dict[str, Any] = {"weight_decay": decay, "maximize": False, "fused": True}
            if settings.name == "sgd":
                momenta: list[Tensor | None] = [
                    *_in_memory_order(s["momentum_buffer"] for s in states)
                ]
                nesterov = settings.nesterov and settings.momentum > 0
                options |= {"momentum": settings.momentum, "dampening": 0, "nesterov": nesterov}
                sgd(weights, gradients, momenta, lr=lr, **options)
            else:
                means, squares, counts = (
                    _in_memory_order(state[key] for state in states)
                    for key in ("exp_avg", "exp_avg_sq", "step")
                )
                options |= {"beta1": settings.momentum, "beta2": settings.beta2, "amsgrad": False}
                options |= {"eps": settings.eps}
                adamw(weights, gradients, means, squares, [], counts, lr=lr, **options)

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


def _in_memory_order(tensors: Iterable[Tensor]) -> list[Tensor]:
    """View channels-last kernels as contiguous, since a CPU's fused step first copies the rest."""
    return [
        each.permute(0, 2, 3, 1)
        if each.is_cpu and each.ndim == 4 and not each.is_contiguous()
        else each
        for each in tensors
    ]
