"""CUDA's autocast, from the lists in the header that comes with torch."""

import re
from functools import partial
from pathlib import Path

import torch
import torchvision  # noqa: F401  It defines the operations that are registered below.

from tests.simulated_cuda.kernels import find_operation
from tests.simulated_cuda.tensors import BACKEND, is_on_device, map_arguments, tensors_in

_KEY = "AutocastPrivateUse1"
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_HEADER = Path(torch.__file__).parent / "include" / "ATen" / "autocast_mode.h"


def register():
    """Returns the libraries, which the caller must keep."""
    fallback, aten, vision = (
        torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten", "torchvision")
    )
    fallback.fallback(torch.library.fallthrough_kernel, _KEY)
    policies = {
        "LOWER_PRECISION_FP": _in_half,
        "FP32": _in_fp32,
        "FP32_SET_OPT_DTYPE": _in_fp32,
        "PROMOTE": _in_widest,
    }
    header = _HEADER.read_text(encoding="utf-8")
    for macro, policy in policies.items():
        for name in _listed(header, macro):
            aten.impl(name, partial(policy, find_operation(name)), _KEY)
    aten.impl("binary_cross_entropy", _refuse_binary_cross_entropy, _KEY)
    vision.impl("nms", partial(_in_fp32, find_operation("nms", "torchvision")), _KEY)
    vision.impl("roi_align", _roi_align, _KEY)
    return fallback, aten, vision


def _listed(header, macro):
    """A macro's entries are `_(name)` or `_(name, overload)`."""
    body = re.search(rf"#define AT_FORALL_{macro}\(_\)(.*?)\n\n", header, re.DOTALL)[1]
    return [entry.replace(", ", ".") for entry in re.findall(r"_\((\w+(?:, \w+)?)\)", body)]


def _is_eligible(value):
    return is_on_device(value) and value.is_floating_point() and value.dtype != torch.float64


def _call_in(dtype, operation, args, kwargs):
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST), torch._C.DisableTorchFunction():
        args, kwargs = map_arguments(
            lambda value: value.to(dtype) if _is_eligible(value) else value, (args, kwargs)
        )
        return operation(*args, **kwargs)


def _in_half(operation, /, *args, **kwargs):
    return _call_in(torch.get_autocast_dtype(BACKEND), operation, args, kwargs)


def _in_fp32(operation, /, *args, **kwargs):
    return _call_in(torch.float32, operation, args, kwargs)


def _in_widest(operation, /, *args, **kwargs):
    has_fp32 = any(each.dtype == torch.float32 for each in tensors_in(args) if is_on_device(each))
    return (_in_fp32 if has_fp32 else _in_half)(operation, *args, **kwargs)


def _roi_align(features, *args):
    operation = find_operation("roi_align", "torchvision")
    return _in_fp32(operation, features, *args).to(features.dtype)


def _refuse_binary_cross_entropy(*args, **kwargs):
    raise RuntimeError("binary_cross_entropy and BCELoss are unsafe to autocast.")
