"""Device tensors: tensors of torch's spare backend, PrivateUse1, that point at host memory."""

import torch

from tests.simulated_cuda.device_memory import Allocation

BACKEND = "simulated"
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DEVICE_KEY = torch._C.DispatchKey.PrivateUse1


def is_on_device(value):
    return isinstance(value, torch.Tensor) and torch._C._dispatch_keys(value).has(_DEVICE_KEY)


def host_view(tensor):
    """A CPU tensor over a device tensor's memory."""
    view = torch.empty(0, dtype=tensor.dtype)
    if allocation := getattr(tensor.untyped_storage(), "allocation", None):
        view.set_(allocation.host_storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return view


def adopt(host):
    """A device tensor that takes over a CPU tensor's memory."""
    return point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def point_at(tensor, host):
    """Give a device tensor the memory and layout of a CPU tensor."""
    source = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        source.data_ptr(), torch.device(BACKEND, 0), source.nbytes()
    )
    storage.allocation = Allocation(source)
    # The CPU's kernel only sets metadata, so it serves any device.
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KERNEL, tensor, storage, host.storage_offset(), host.shape, host.stride()
    )


def pin(host):
    host.untyped_storage().is_simulated_pinned = True
    return host


def is_pinned(host):
    return hasattr(host.untyped_storage(), "is_simulated_pinned")


def map_arguments(function, value):
    """Apply `function` throughout an operation's arguments or results.

    torch's tree_map is slower, and can leave reference cycles that keep device memory in use.
    """
    if isinstance(value, list | tuple):
        mapped = [map_arguments(function, each) for each in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    if isinstance(value, dict):
        return {name: map_arguments(function, each) for name, each in value.items()}
    return function(value)


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found
