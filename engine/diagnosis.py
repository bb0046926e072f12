"""Finding the first layer whose values go non-finite."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


@contextmanager
def watch_layers(model: nn.Module) -> Iterator[list[str]]:
    """Yield a list that fills with the non-finite values seen, in the order they are computed."""
    findings: list[str] = []

    def check(what: str, values: Any) -> None:
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
        if not findings and not all(tensor.isfinite().all() for tensor in tensors):
            findings.append(what)

    def after_forward(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        check(f"the input of {name}", inputs)
        check(f"the output of {name}", output)
        if getattr(module, "track_running_stats", False):
            check(f"the running statistics of {name}", list(module.buffers()))
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(partial(check, f"the gradient that reaches {name}"))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not list(module.children()):
                hooks.enter_context(module.register_forward_hook(partial(after_forward, name)))
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                hooks.enter_context(weight.register_hook(partial(check, f"the gradient of {name}")))
        yield findings
