"""The simulated device's memory: ordinary host memory, counted and capped."""

import math
from contextlib import contextmanager

import torch

_BLOCK_BYTES = 512  # CUDA's caching allocator rounds every request up to this.

# Which error a full GPU gives depends on who asked for the memory.
OUT_OF_MEMORY_ERRORS = {
    "allocator": (torch.OutOfMemoryError, "CUDA out of memory. Tried to allocate {mib:.2f} MiB."),
    "driver": (torch.AcceleratorError, "CUDA error: out of memory"),
    "cublas": (
        RuntimeError,
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ),
    "cudnn": (RuntimeError, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    "cudnn_search": (RuntimeError, "FIND was unable to find an engine to execute this computation"),
    "triton": (RuntimeError, "Triton Error [CUDA]: out of memory"),
}


class Memory:
    """In bytes. Only live tensors count: there is no cache, fragmentation or workspace."""

    def __init__(self):
        self.used = 0
        self.peak = 0
        self.cap = math.inf
        self.refusals = 0  # how often the cap raised an error
        self.cache_releases = 0  # calls of torch.cuda.empty_cache
        self._error = "allocator"

    def reset_peak(self):
        self.peak = self.used

    @contextmanager
    def capped(self, cap, error="allocator"):
        """Within this, a tensor that takes `used` past `cap` raises OUT_OF_MEMORY_ERRORS[error]."""
        earlier = self.cap, self._error
        self.cap, self._error = cap, error
        try:
            yield
        finally:
            self.cap, self._error = earlier

    def take(self, size):
        if size and self.used + size > self.cap:
            self.refusals += 1
            kind, message = OUT_OF_MEMORY_ERRORS[self._error]
            raise kind(message.format(mib=size / 2**20))
        self.used += size
        self.peak = max(self.peak, self.used)


memory = Memory()


class Allocation:
    """Keeps the host storage behind a device storage alive, and charges for it meanwhile."""

    def __init__(self, host_storage):
        self._memory, self._size = memory, 0  # Nothing is owed if `take` raises.
        size = math.ceil(host_storage.nbytes() / _BLOCK_BYTES) * _BLOCK_BYTES
        memory.take(size)
        self._size, self.host_storage = size, host_storage

    def __del__(self):
        self._memory.used -= self._size
