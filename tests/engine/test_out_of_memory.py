import gc
import weakref

import pytest
import torch
from torch._inductor.exc import InductorError

from halfstep.engine.device import is_out_of_memory
from tests.simulated_cuda import OUT_OF_MEMORY_ERRORS, memory, simulate
from tests.small_models import Toy, build_family, make_updater, toy_batch

ERRORS = [
    RuntimeError("FIND was unable to find an engine to execute this computation"),
    RuntimeError("GET was unable to find an engine to execute this computation"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("CUDA error: out of memory"),
    RuntimeError("Triton Error [CUDA]: out of memory"),
    InductorError(torch.OutOfMemoryError("Tried to allocate 2.00 GiB"), None),
    RuntimeError("could not create a primitive"),
    RuntimeError("std::bad_alloc"),
    MemoryError(),
]


def fail_on_whole_batches(model, fail):
    model.head.register_forward_pre_hook(
        lambda _, inputs: fail(inputs[0]) if len(inputs[0]) > 4 else None
    )
    return model


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: repr(error)[:50])
def test_each_librarys_error_splits_the_batch(error, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # It is slow, and is tested below.

    def fail(_):
        raise error

    updater = make_updater(fail_on_whole_batches(Toy(), fail), auto=True)
    assert updater.update(toy_batch(8), 0).skipped_for is None
    assert updater.accumulation.steps == 2


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("could not create a primitive descriptor for the convolution primitive"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        InductorError(ZeroDivisionError(), None),
        KeyError("out of memory"),
    ],
)
def test_other_errors_are_not_mistaken_for_it(error):
    assert not is_out_of_memory(error)


@pytest.mark.parametrize("sam", [None, {"rho": 0.05, "adaptive": False}])
def test_the_failed_pass_is_freed_before_the_retry(sam):
    activations, survivors = [], []

    def fail(activation):
        activations.append(weakref.ref(activation))
        # The local name makes a cycle on every Python, as contextlib does from 3.12 on.
        error = torch.OutOfMemoryError("planted")
        raise error

    model = fail_on_whole_batches(Toy(), fail)
    model.register_forward_pre_hook(
        lambda *_: survivors.extend(each() is not None for each in activations)
    )
    gc.disable()
    try:
        make_updater(model, auto=True, sam=sam).update(toy_batch(8), 0)
    finally:
        gc.enable()
    assert survivors
    assert not any(survivors)


def test_running_out_while_compiling_leaves_compiling_on(monkeypatch, messages):
    batch_sizes = []

    def compile_if_it_fits(graph, inputs, **_):
        batch_sizes.append(next(len(each) for each in inputs if each.shape[1:] == (3, 4, 4)))
        if batch_sizes[-1] > 4:
            raise torch.OutOfMemoryError("while autotuning")
        return graph

    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_if_it_fits)
    make_updater(Toy(), auto=True, compile=True).update(toy_batch(8), 0)
    assert batch_sizes == [8, 4]
    assert "Compiling failed" not in messages.text


def splits_under_a_cap(errors):
    """For each kind of error, where `auto` settles if half the batch fits with little to spare."""
    keys = ("precision=fp16", "batch_size=8", "accumulation=auto")
    updater, (batch,) = build_family("yolov3_tiny", *keys, device="cuda", steps=1)
    peaks = {}
    for steps in (1, 2):
        updater.accumulation.steps = steps
        memory.reset_peak()
        updater.update(batch, 0)
        peaks[steps] = memory.peak
    splits = []
    for error in errors:
        updater.accumulation.steps, releases = 1, memory.cache_releases
        with memory.capped(peaks[2] + (peaks[1] - peaks[2]) // 4, error):
            assert updater.update(batch, 1).skipped_for is None
        assert memory.cache_releases > releases
        splits.append(updater.accumulation.steps)
    return splits


def test_auto_settles_at_two_where_half_the_batch_fits_on_the_gpu():
    errors = ["allocator", "allocator", *OUT_OF_MEMORY_ERRORS]
    assert simulate(splits_under_a_cap, errors) == [2] * len(errors)
