"""Optimizers, schedules and callbacks as a user would write them."""

import copy
from collections import deque
from functools import partialmethod

import numpy as np
import torch

import halfstep


def polynomial(step, total_steps, power=1.0):
    return (1 - step / total_steps) ** power


def with_own_warmup(step, total_steps, warmup_steps):
    return 0.5 if step < warmup_steps else 1


def negative_at_last(step, total_steps):
    return np.float32(1 - 2 * step / total_steps)


class Awkward(torch.optim.Optimizer):
    """It keeps every kind of state, draws noise, and views its gradients."""

    def __init__(self, params, lr=0.01, noise=0.1):
        super().__init__(params, {"lr": lr, "noise": noise, "pace": 1.0, "shape": lambda x: x})

    @torch.no_grad()
    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            group["pace"] *= np.sqrt(0.9)
            for weight in group["params"]:  # It does not expect a weight without a gradient.
                state, flat = self.state[weight], weight.grad.view(1, -1)
                state["history"] = torch.cat([state.get("history", flat[:0]), flat])
                state["norms"] = [*state.get("norms", []), flat.double().norm()]
                state["count"] = state.get("count", torch.tensor(2**40)) + 1
                size = (state["count"] % 7 + sum(state["norms"]) % 1) * group["pace"]
                size = size.item() / (group["steps"] + self.state["calls"])
                direction = state["history"].mean(0) + group["noise"] * torch.randn(flat.numel())
                weight.view(-1).sub_(direction, alpha=group["lr"] * size)


class Labelled(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            assert self.state[weight].setdefault("kind", "plain") == "plain"
        super().step()


class Windowed(torch.optim.SGD):
    def step(self):
        self.state["window"] = deque(maxlen=3)


class Failing(torch.optim.RMSprop):
    """It fails at a chosen step, after changing its weights and its state."""

    fails_at, how = None, None

    def step(self):
        super().step()
        weight = self.param_groups[0]["params"][0]
        if self.state[weight]["step"] == self.fails_at:
            if self.how == "error":
                raise torch.OutOfMemoryError("planted")
            weight.data.fill_(torch.nan)


class Recorder(halfstep.Callback):
    """It also meddles with all that it is given, and fails in the method named `fails_in`."""

    calls = []  # noqa: RUF012

    def __init__(self, fails_in=None):
        self.fails_in = fails_in

    def _record(self, method, *arguments):
        self.calls.append((method, *copy.deepcopy(arguments)))
        getattr(arguments[-1], "metrics", arguments[-1]).clear()
        torch.manual_seed(len(self.calls))
        if method == self.fails_in:
            raise ConnectionError("planted")

    on_start = partialmethod(_record, "on_start")
    on_log = partialmethod(_record, "on_log")
    on_evaluation = partialmethod(_record, "on_evaluation")
    on_end = partialmethod(_record, "on_end")
