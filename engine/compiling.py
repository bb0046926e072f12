"""Running a model's losses under torch.compile, with a fallback to eager mode."""

import logging
from collections.abc import Callable
from typing import Literal

import torch

from halfstep.engine.contract import Batch, Losses, Model
from halfstep.engine.precision import Precision
from halfstep.errors import first_line

log = logging.getLogger(__name__)

CompileMode = bool | Literal["reduce-overhead"]
_MAX_VARIANTS = 256  # per compiled function: frozen sets × image sizes × micro-batch sizes


class CompiledLosses:
    def __init__(self, model: Model, precision: Precision, mode: CompileMode) -> None:
        self._model = model
        self._uses_graphs = mode == "reduce-overhead" and precision.device.type == "cuda"
        self._compiled: Callable[[Batch], Losses] | None = None
        if mode:
            # Inductor would otherwise optimise away the casts that emulate half precision.
            options = {
                "emulate_precision_casts": precision.is_emulated,
                "triton.cudagraphs": self._uses_graphs,
            }
            # Shapes are static, so that the code that runs does not depend on earlier batches.
            self._compiled = model._compile_losses(
                lambda function: torch.compile(function, dynamic=False, options=dict(options))
            )

    def __call__(self, batch: Batch) -> Losses:
        if self._compiled is None:
            return self._model.losses(batch)
        with (
            torch._dynamo.config.patch(recompile_limit=_MAX_VARIANTS),
            # The backward pass is traced now, under autocast, which would put the gradients of
            # fp32 regions in half. The engine runs it outside of autocast.
            torch._functorch.config.patch(backward_pass_autocast="off"),
        ):
            if self._uses_graphs:
                return self._replay(self._compiled, batch)
            return self._compiled(batch)

    def _replay(self, compiled: Callable[[Batch], Losses], batch: Batch) -> Losses:
        # A CUDA graph's next replay overwrites its outputs, so gradients and carry need copies.
        torch.compiler.cudagraph_mark_step_begin()
        for weight in self._model.parameters():
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        losses = compiled(batch)
        return losses._replace(carry=None if losses.carry is None else losses.carry.clone())

    def fall_back_after(self, error: Exception) -> bool:
        """If the compiler raised this error, switch to eager mode and return True."""
        is_from_compiler = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
        if self._compiled is None or not is_from_compiler:
            return False
        self._compiled = None
        log.warning(f"Compiling failed ({first_line(error)}), so the run goes on without it.")
        return True
