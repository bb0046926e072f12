"""Autocast, TF32 and loss scaling, which one precision setting decides together."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from halfstep.engine.cpu.half import RoundedProducts, has_fast_kernels
from halfstep.errors import InputError

PrecisionName = Literal["fp32", "fp16", "bf16"]
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_AMPERE = (8, 0)  # the first compute capability with bf16


def supports_bf16(device: torch.device) -> bool:
    """Whether the device can run bf16. Every CPU can, if only by emulation."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= _AMPERE


def has_native_bf16() -> bool:
    return has_fast_kernels(torch.bfloat16)


def choose_precision(
    name: PrecisionName | Literal["auto"], device: torch.device, *, may_use_cpu_bf16: bool = False
) -> PrecisionName:
    if device.type != "cuda":
        fastest: PrecisionName = "bf16" if may_use_cpu_bf16 and has_native_bf16() else "fp32"
        return fastest if name == "auto" else name
    has_bf16 = supports_bf16(device)
    if name == "bf16" and not has_bf16:
        raise InputError(
            f"precision=bf16: {torch.cuda.get_device_name(device)} has no bf16. Use precision=fp16."
        )
    if name == "auto":
        return "bf16" if has_bf16 else "fp16"
    return name


class Precision:
    def __init__(self, name: PrecisionName, device: torch.device, tf32: bool = False) -> None:
        """`tf32` lets a GPU round the inputs of fp32 convolutions to TF32."""
        self.name = name
        self.tf32 = tf32
        self.device = device
        self.dtype = _DTYPES[name]
        self.is_half = name != "fp32"
        self.is_emulated = (
            self.is_half and device.type == "cpu" and not has_fast_kernels(self.dtype)
        )

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Wrap one forward pass. Casts are not cached, so changed weights are always seen."""
        with self._fp32_math():
            if not self.is_half:
                yield
                return
            autocast = torch.autocast(self.device.type, self.dtype, cache_enabled=False)
            with autocast, self._emulation():
                yield

    def backward(self, loss: Tensor, factor: float) -> None:
        """Back-propagate `factor` times the loss."""
        # Activation checkpointing repeats parts of the forward pass here, under its own autocast.
        with self._fp32_math(), self._emulation():
            torch.autograd.backward(loss * factor)  # Passing a gradient would import sympy.

    def _emulation(self) -> AbstractContextManager[Any]:
        return RoundedProducts(self.dtype) if self.is_emulated else nullcontext()

    @contextmanager
    def _fp32_math(self) -> Iterator[None]:
        """Set the process-wide TF32 switches for one pass, and restore them afterwards.

        Convolutions use TF32 only with `tf32`, although PyTorch's default is on. Matrix products
        never use it, since they compute similarities.
        """
        cudnn: Any = torch.backends.cudnn
        matmul = torch.backends.cuda.matmul
        with ExitStack() as restore:
            if self.device.type == "cuda":
                # Reading `allow_tf32` raises if the caller has set `fp32_precision`, and setting
                # `fp32_precision` would make it raise for any library that reads it.
                for switch, current, wanted in (
                    (cudnn, cudnn.conv.fp32_precision, self.tf32),
                    (matmul, matmul.fp32_precision, False),
                ):
                    if (current == "tf32") != wanted:
                        switch.allow_tf32 = wanted
                        restore.callback(setattr, switch, "allow_tf32", not wanted)
            yield


@dataclass
class LossScale:
    """fp16's loss scale. It changes only when an update commits."""

    value: float
    floor: float
    growth_interval: int
    clean_updates: int = 0

    CEILING = 2.0**24

    def commit(self, value: float) -> None:
        """Record that an update succeeded at `value`."""
        self.clean_updates = self.clean_updates + 1 if value == self.value else 0
        self.value = value
        if self.clean_updates >= self.growth_interval:
            self.value, self.clean_updates = min(2 * value, self.CEILING), 0

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "clean_updates": self.clean_updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value, self.clean_updates = state["value"], state["clean_updates"]
