"""Any `torch.optim.Optimizer`, with the guarantees of the built-in ones.

It steps on contiguous copies of the weights, which are written back only if the step succeeds.
So it cannot leave an update half done, and never meets channels-last weights, which many
optimizers cannot `view`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.utils._pytree import tree_map_only

from halfstep.engine.contract import Model
from halfstep.engine.freezing import Freezer
from halfstep.engine.gradients import seed_generators
from halfstep.engine.optimizer import Optimizer, OptimizerSettings
from halfstep.engine.optimizer_state import NamedState
from halfstep.engine.param_groups import ParamGroup
from halfstep.engine.schedule import AnySchedule
from halfstep.errors import InputError, RunError, first_line

Factory = Callable[[list[Any]], Any]  # from weights, or from param groups, to an optimizer

_MUON_ADAMW_BETA2 = 0.95  # the usual value for the AdamW that goes with Muon


class OwnOptimizer(Optimizer):
    """torch's Muon takes only matrices, so it gets flattened filters, and AdamW takes the rest."""

    undoes_failed_steps = True

    def __init__(
        self,
        model: Model,
        factory: Factory,
        lr: float,
        schedule: AnySchedule,
        freezer: Freezer,
        groups: Mapping[ParamGroup, Sequence[str]],
        seed: int,
    ) -> None:
        weights = {name: model.get_parameter(name) for name in freezer.unfreezes}
        defaults, self.is_muon = _inspect(factory, next(iter(weights.values())).device)
        if "weight_decay" not in defaults and any(group.weight_decay for group in groups):
            raise InputError("optimizer.groups: sets weight_decay, which this optimizer lacks.")
        decay = defaults.get("weight_decay", 0)
        settings = OptimizerSettings("adamw", lr, decay, beta2=_MUON_ADAMW_BETA2)
        super().__init__(model, settings, schedule, freezer, groups)
        self._seed = seed
        self._copies = {
            name: self._copy_of(weight)
            for name, weight in weights.items()
            if weight.ndim > 1 or not self.is_muon
        }
        self._for_adamw = {weight for name, weight in weights.items() if name not in self._copies}
        if self.is_muon:
            count = len(self._for_adamw)
            self.notes = [f"AdamW takes {count:,} biases and norm weights, at the same rate"]
        if not self._copies:
            raise InputError("optimizer: Muon needs matrices or filters, and the model has none.")

        self._factory, self._has_decay = factory, "weight_decay" in defaults
        self._own_groups = {}
        for group, names in groups.items():
            self._members[group] = [w for w in self._members[group] if w in self._for_adamw]
            if copies := [self._copies[name] for name in names if name in self._copies]:
                self._own_groups[group] = copies
        self._try_a_step(
            {},
            "It must step from dense gradients alone, with no closure and no second derivatives.",
        )
        self._optimizer, self._named = self._build()

    def allocate(self, weights: Sequence[Tensor]) -> None:
        super().allocate([weight for weight in weights if weight in self._for_adamw])

    @torch.no_grad()
    def step(self, step: int) -> None:
        """If this raises, the weights and the state are as they were."""
        names = [name for name in self._copies if self._weights[name].grad is not None]
        weights = [self._weights[name] for name in names]
        # Activations are freed by now, so these copies seldom add to the peak memory.
        before = _cloned(self._named.save())
        try:
            stepped = self._step_copies(names, step)
        except BaseException:
            self._named.load(before)
            raise
        finally:
            for name in names:
                self._copies[name].grad = None
        if weights:
            torch._foreach_copy_(weights, stepped)
        super().step(step)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._named.save()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for_adamw = {name for name in self._weights if name not in self._copies}
        super().load_state_dict({name: state[name] for name in state if name in for_adamw})
        own = {name: state[name] for name in state if name not in for_adamw}
        self._try_a_step(
            own,
            "The saved state does not suit it. Resume with the run's own class and keys, or start "
            "a new run with weights=.",
        )
        self._named.load(_cloned(own))

    def _build(self) -> tuple[torch.optim.Optimizer, NamedState]:
        param_groups = []
        for group, copies in self._own_groups.items():
            keys = {"params": list(copies), "lr": self._settings.lr * group.lr_factor}
            if group.weight_decay is not None and self._has_decay:
                keys["weight_decay"] = group.weight_decay
            param_groups.append(keys)
        optimizer = self._factory(param_groups)
        if len(optimizer.param_groups) != len(param_groups):
            raise InputError("optimizer: must keep the param groups that it is given.")
        return optimizer, NamedState(optimizer, {w: name for name, w in self._copies.items()})

    @torch.no_grad()
    def _try_a_step(self, state: dict[str, Any], advice: str) -> None:
        """Step a throwaway optimizer, so that an unfit one is refused before the run starts."""
        try:
            optimizer, named = self._build()
            if state:
                named.load(_cloned(state))
            for copy in self._copies.values():
                copy.grad = torch.ones_like(copy)
            optimizer.step()
            named.load(named.save())
        except InputError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise InputError(f"optimizer: fails a trial step ({cause}). {advice}") from error
        for name, copy in self._copies.items():
            copy.grad = None
            copy.view(self._weights[name].shape).copy_(self._weights[name])

    def _step_copies(self, names: list[str], step: int) -> list[Tensor]:
        """Returns the new values of the named weights."""
        for name in names:
            weight, copy = self._weights[name], self._copies[name]
            copy.view(weight.shape).copy_(weight)
            copy.grad = weight.grad.contiguous().view(copy.shape)  # type: ignore[union-attr]
        param_groups, rates = self._optimizer.param_groups, self._rates(step)
        for keys, group in zip(param_groups, self._own_groups, strict=True):
            keys["lr"] = rates[group]
        # Frozen groups come last. They are hidden, or their step counts would run on without them.
        unfrozen = sum(group.unfreeze.step <= step for group in self._own_groups)
        frozen, param_groups[unfrozen:] = param_groups[unfrozen:], []
        try:
            # Every process draws the same numbers, and so does a resumed run.
            seed_generators(next(iter(self._copies.values())).device, self._seed, step, -1)
            self._optimizer.step()
        finally:
            param_groups += frozen
        stepped = [self._copies[name].view(self._weights[name].shape) for name in names]
        if not get_total_norm(stepped).isfinite():
            raise RunError(
                f"At step {step + 1:,}, {type(self._optimizer).__name__} made weights non-finite "
                "from finite gradients, so the update was undone. Check the optimizer's keys, "
                "such as lr and eps."
            )
        return stepped

    def _copy_of(self, weight: Tensor) -> nn.Parameter:
        values = weight.detach().clone(memory_format=torch.contiguous_format)
        return nn.Parameter(values.flatten(1) if self.is_muon else values)


def _inspect(factory: Factory, device: torch.device) -> tuple[dict[str, Any], bool]:
    """Build the optimizer on one matrix. Returns its defaults, and whether it is torch's Muon."""
    optimizer = factory([nn.Parameter(torch.ones(2, 2, device=device))])
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError("optimizer._target_: must give a torch.optim.Optimizer.")
    try:
        inspect.signature(optimizer.step).bind()
    except TypeError:
        raise InputError(
            f"optimizer: {type(optimizer).__name__} needs a closure, to compute the loss again "
            "within its step, and an update here has one gradient. Choose another optimizer; for "
            "sharpness-aware minimisation there is optimizer=sam."
        ) from None
    return optimizer.defaults, isinstance(optimizer, torch.optim.Muon)


def _cloned(state: dict[str, Any]) -> dict[str, Any]:
    return dict(tree_map_only(Tensor, Tensor.clone, state))
