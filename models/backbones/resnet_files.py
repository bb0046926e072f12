"""Recognising a ResNet in a file of tensors, whichever library named them."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from halfstep.models.backbones.resnet import RESNETS

_FIRST_BLOCK = "layer1.0.conv1.weight"
_TRANSFORMERS_LAYER = re.compile(
    r"(?P<prefix>.*?)(?:embedder\.embedder|encoder\.stages\.(?P<stage>\d)\.layers\.(?P<block>\d+)"
    r"\.(?:layer\.(?P<layer>\d)|shortcut))\.(?P<kind>convolution|normalization)\.(?P<tensor>\w+)"
)


def torchvision_names(names: Collection[str]) -> dict[str, str]:
    """Map the names that are a ResNet's to torchvision's, under a prefix without numbers."""
    renamed = {name: _from_transformers(name) for name in names}
    modules = _sequential_children(names)
    for name in renamed.values():
        if name.endswith(f".{_FIRST_BLOCK}"):
            prefix = name.removesuffix(_FIRST_BLOCK)
            modules[prefix] = _unnumbered(prefix)
    for name, new in renamed.items():
        if old := next((module for module in modules if new.startswith(module)), None):
            renamed[name] = modules[old] + new.removeprefix(old)
    return {name: new for name, new in renamed.items() if new != name}


def resnet_settings(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the `model` keys of the first ResNet among tensors that have torchvision's names.

    They are empty for a ResNet that is none of ours, such as ResNet-D or ResNeXt.
    """
    first = next((name for name in tensors if name.endswith(_FIRST_BLOCK)), "")
    prefix = first.removesuffix(_FIRST_BLOCK)
    shapes = {
        name.removeprefix(prefix): tuple(each.shape)
        for name, each in tensors.items()
        if name.startswith(prefix) and each.dim() == 4
    }
    stem, inner = shapes.get("conv1.weight"), shapes.get("layer1.0.conv2.weight")
    if not stem or not inner or stem[1:] not in ((3, 3, 3), (3, 7, 7)) or inner[0] != inner[1]:
        return {}
    depths = tuple(
        sum(bool(re.fullmatch(rf"layer{stage}\.\d+\.conv1\.weight", name)) for name in shapes)
        for stage in range(1, 5)
    )
    found = depths, "layer1.0.conv3.weight" in shapes, 64 * inner[0]
    for name, design in RESNETS.items():
        is_bottleneck = design.inner_width is not None
        if found == (design.depths, is_bottleneck, (design.inner_width or 64) * stem[0]):
            stem_name = "small" if stem[-1] == 3 else "standard"
            return {"backbone": name, "width": stem[0], "stem": stem_name}
    return {}


def _from_transformers(name: str) -> str:
    if not (found := _TRANSFORMERS_LAYER.fullmatch(name)):
        return name
    is_norm = found["kind"] == "normalization"
    module = f"{'bn' if is_norm else 'conv'}{int(found['layer'] or 0) + 1}"
    if found["stage"]:
        within = module if found["layer"] else f"downsample.{int(is_norm)}"
        module = f"layer{int(found['stage']) + 1}.{found['block']}.{within}"
    return f"{found['prefix']}{module}.{found['tensor']}"


def _sequential_children(names: Collection[str]) -> dict[str, str]:
    """Name the children of `nn.Sequential(*resnet.children())`, with or without its pooling."""
    stages = defaultdict(list)
    for name in names:
        if found := re.fullmatch(r"(.*\.|)(\d)\.0\.conv1\.weight", name):
            stages[found[1]].append(found[2])
    modules = ("conv1", "bn1", "layer1", "layer2", "layer3", "layer4")
    return {
        f"{prefix}{number}.": f"{_unnumbered(prefix)}{module}."
        for prefix, numbers in stages.items()
        if len(numbers) == 4
        for number, module in zip(("0", "1", *sorted(numbers)), modules, strict=True)
    }


def _unnumbered(prefix: str) -> str:
    """A number in a name counts as a layer's, which stays when prefixes are swapped."""
    return re.sub(r"\b(\d+)\.", r"child\1.", prefix)
