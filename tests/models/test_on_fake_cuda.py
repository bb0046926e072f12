"""CUDA's autocast rules without a GPU. A tensor left on the CPU, or a host sync, raises here."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)

from halfstep.data.rendering import render
from halfstep.models.classifier import Classifier
from halfstep.models.detector import Detector
from halfstep.models.faster_rcnn import FasterRcnn
from halfstep.models.moco import Moco
from halfstep.models.ssd import Ssd
from halfstep.models.ssd.anchors import stock_sizes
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


BUILDERS = {
    **{
        name: partial(Yolo, name, ["a", "b"], [[9, 9]] * len(architecture.anchors), 0.5, 100)
        for name, architecture in ARCHITECTURES.items()
    },
    "darknet_loss": lambda: Yolo("yolov3_tiny", ["a"], [[9, 9]] * 6, 0.5, 100, loss="darknet"),
    "ssd": lambda: Ssd(["a"], "mobilenet_v1", 64, "standard", "live", stock_sizes(96), 0.5, 100),
    "ssd_frozen": lambda: Ssd(
        ["a"], "resnet18", 8, "standard", "frozen", stock_sizes(96), 0.5, 100
    ),
    "classifier": lambda: Classifier(["a", "b"], "wrn16_8", 8, "small", 0.1),
    "moco": lambda: Moco("resnet18", 8, "small", 2, 16, 10, 0.99, 0.1, True, 2),
}


def model_and_batch(name, device):
    with torch.device(device):
        model = BUILDERS[name]()
        if not isinstance(model, Detector):
            images = torch.empty(4, 2, 16, 16, 3, dtype=torch.uint8)
            return model, {"images": images, "labels": torch.empty(4, dtype=torch.int64)}
        return model, {
            "images": torch.empty(2, 64, 96, 3, dtype=torch.uint8),
            "colour_maps": torch.empty(2, 3, 4),
            "boxes": torch.empty(2, 16, 4),
            "labels": torch.empty(2, 16, dtype=torch.int64),
        }


def record_convolutions(model):
    seen = []
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(lambda _, inputs, out: seen.append((inputs[0], out)))
    return seen


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_forward_and_losses(name, dtype):
    with FakeTensorMode(), torch.no_grad():
        model, batch = model_and_batch(name, "cuda")
        seen = record_convolutions(model)
        with cuda_autocast(dtype):
            sums, _, carry = model.losses(batch)
            outputs = list(sums.values())
            if isinstance(model, Detector):
                outputs += model.scored_boxes(model.eval().look(batch))
        model.after_update([carry])
    assert {output.dtype for _, output in seen} == {dtype}
    assert seen[0][0].dtype == torch.float32
    assert seen[0][0].is_contiguous(memory_format=torch.channels_last)
    assert {(each.device.type, each.dtype) for each in outputs} == {("cuda", torch.float32)}


def test_faster_rcnn_around_its_syncing_proposal_stage():
    with FakeTensorMode(), torch.no_grad():
        with torch.device("cuda"):
            sizes = [16, 32, 64, 128]
            model = FasterRcnn(
                ["a"], "resnet18", 8, "standard", "frozen", 8, sizes, *[9] * 4, 0.5, 9
            )
            images, rois = torch.empty(2, 3, 64, 96), [torch.empty(5, 4), torch.empty(3, 4)]
        seen = record_convolutions(model)
        with cuda_autocast(torch.float16):
            levels = model.backbone(model.standardise(images))
            anchors, _, *scores = model.rpn(images, levels)
            outputs = [anchors, *scores, *model.roi_heads(levels[:1], rois, (64, 96))]
    assert {output.dtype for _, output in seen} == {torch.float16}
    assert {(each.device.type, each.dtype) for each in outputs} == {("cuda", torch.float32)}


def test_views_render_on_the_device():
    with FakeTensorMode():
        images = torch.empty(4, 48, 48, 3, dtype=torch.uint8, device="cuda")
        views = render(images, torch.empty(4, 10, device="cuda"), 32, range(4, 10))
    assert (views.device.type, views.dtype, views.shape) == ("cuda", torch.uint8, (4, 32, 32, 3))


@pytest.mark.parametrize("name", ["yolov3_tiny", "ssd"])
def test_the_backward_pass_needs_no_values_either(name):
    model, batch = model_and_batch(name, "meta")
    del batch["colour_maps"]  # They need autocast, which the meta device lacks.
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
