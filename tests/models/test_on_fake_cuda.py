"""CUDA's autocast rules without a GPU. A tensor left on the CPU, or a host sync, raises here."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)

from halfstep.models.yolo import Yolo
from halfstep.models.yolo.architectures import ARCHITECTURES

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")


@contextmanager
def cuda_autocast(dtype):
    """torch.autocast switches itself off where it finds no GPU."""
    earlier = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", earlier)


def model_and_batch(name, device):
    with torch.device(device):
        model = Yolo(name, ["a", "b"], [[9, 9]] * ARCHITECTURES[name].anchor_count, 0.5, 100)
        return model, {
            "images": torch.empty(2, 64, 96, 3, dtype=torch.uint8),
            "colour_maps": torch.empty(2, 3, 4),
            "boxes": torch.empty(2, 16, 4),
            "labels": torch.empty(2, 16, dtype=torch.int64),
        }


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_forward_and_losses(name, dtype):
    with FakeTensorMode(), torch.no_grad():
        model, batch = model_and_batch(name, "cuda")
        seen = []
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                module.register_forward_hook(lambda _, inputs, out: seen.append((inputs[0], out)))
        with cuda_autocast(dtype):
            sums, count, _ = model.losses(batch)
            outputs = [*sums.values(), count, *model.eval().scored_boxes(batch["images"])]
    assert {output.dtype for _, output in seen} == {dtype}
    assert seen[0][0].dtype == torch.float32
    assert seen[0][0].is_contiguous(memory_format=torch.channels_last)
    assert {(each.device.type, each.dtype) for each in outputs} == {("cuda", torch.float32)}


def test_the_backward_pass_needs_no_values_either():
    model, batch = model_and_batch("yolov3_tiny", "meta")
    batch["colour_maps"] = None  # They need autocast, which the meta device lacks.
    sum(model.losses(batch).sums.values()).backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_fake_tensors_do_catch_these_faults():
    with FakeTensorMode():
        values = torch.empty(3, device="cuda")
        with pytest.raises(DataDependentOutputException):
            values.sum().item()
        with pytest.raises(DynamicOutputShapeException):
            values.masked_select(values > 0)
        with pytest.raises(RuntimeError, match="device"):
            values + torch.empty(3)
