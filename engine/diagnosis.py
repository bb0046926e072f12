"""Finding the first layer whose values go non-finite."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


class NonFinite(NamedTuple):
    """Where a NaN or an infinity appeared. It prints as its description."""

    description: str
    layer: str | None = None
    is_gradient: bool = False

    def __str__(self) -> str:
        return self.description


@contextmanager
def watch_layers(model: nn.Module) -> Iterator[list[NonFinite]]:
    """Yield a list that receives the first non-finite value of any forward or backward pass."""
    found: list[NonFinite] = []

    def check(where: NonFinite, values: Any) -> None:
        tensors = [leaf.detach() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
        if not found and not all(tensor.isfinite().all() for tensor in tensors):
            found.append(where)

    def after_forward(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        check(NonFinite(f"the input of {name}", name), inputs)
        check(NonFinite(f"the output of {name}", name), output)
        if getattr(module, "track_running_stats", False):
            check(NonFinite(f"the running statistics of {name}", name), list(module.buffers()))
        if isinstance(output, Tensor) and output.requires_grad:
            where = NonFinite(f"the gradient that reaches {name}", name, is_gradient=True)
            output.register_hook(partial(check, where))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not list(module.children()):
                hooks.enter_context(module.register_forward_hook(partial(after_forward, name)))
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                layer = name.rpartition(".")[0]
                where = NonFinite(f"the gradient of {name}", layer, is_gradient=True)
                hooks.enter_context(weight.register_hook(partial(check, where)))
        yield found
