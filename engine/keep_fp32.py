"""Running chosen layers in fp32 inside a half-precision model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from halfstep.engine.contract import Model
from halfstep.engine.selection import select_modules


@dataclass
class _InFp32:
    """Replaces a module's `forward`. Unlike a closure, it follows the module through deepcopy."""

    module: nn.Module
    device_type: str
    patched: Callable[..., Any] | None  # the `forward` that the user has set on the module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, _to_fp32, (args, kwargs))
        with torch.autocast(self.device_type, enabled=False):
            if self.patched:
                return self.patched(*args, **kwargs)
            return type(self.module).forward(self.module, *args, **kwargs)


def keep_in_fp32(model: Model, patterns: Sequence[str], device: torch.device) -> None:
    """Run the modules that match `patterns` in fp32, undoing any earlier call."""
    for module in model.modules():
        if isinstance(earlier := vars(module).get("forward"), _InFp32):
            del module.forward
            if earlier.patched:
                module.forward = earlier.patched
    selections = [select_modules(model, pattern, "precision.keep_fp32") for pattern in patterns]
    for module in map(model.get_submodule, set().union(*selections)):
        module.forward = _InFp32(module, device.type, vars(module).get("forward"))


def modules_in_fp32(model: nn.Module) -> set[nn.Module]:
    """Return the modules that `keep_in_fp32` has chosen, and all that they hold."""
    chosen = (each for each in model.modules() if isinstance(vars(each).get("forward"), _InFp32))
    return {inner for module in chosen for inner in module.modules()}


def _to_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
