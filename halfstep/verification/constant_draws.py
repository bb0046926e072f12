"""Replacing torch's random draws with constants, which do not depend on how a batch is split."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class ConstantDraws(TorchDispatchMode):
    """Dropout keeps everything, a shuffle moves nothing, and noise has one value."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.native_dropout.default:  # A GPU draws and masks in one kernel.
            return func(args[0], 0.0, True)
        drawn = func(*args, **(kwargs or {}))
        match func.overloadpacket.__name__.removesuffix("_"):
            case "bernoulli":
                drawn.fill_(1)
            case "rand" | "rand_like" | "randn" | "randn_like" | "normal" | "exponential":
                drawn.fill_(0.5)
            case "uniform":  # Bounds that have their default values are left out.
                low, high = args[1] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
                drawn.fill_((low + high) / 2)
            case "randint":  # Its last arguments are the upper bound and the shape.
                drawn.fill_(args[-2] - 1)
            case "randperm":
                drawn.copy_(torch.arange(len(drawn)))
        return drawn
