"""Guarantee 5."""

import pytest
import torch
from torch import nn

from halfstep.models.detector import Detector
from tests.small_models import DETECTORS

HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@pytest.mark.parametrize("precision", HALVES)
def test_convolutions_are_half_and_all_else_fp32(build, precision):
    updater, batches = build(f"precision={precision}")
    model, seen = updater.model, set()
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    batch = {name: tensor.to(updater.device) for name, tensor in batches[0].items()}
    with updater.precision.autocast():
        outputs = list(model.losses(batch).sums.values())
        if isinstance(model, Detector):
            outputs += model.scored_boxes(model.eval().forward_batch(batch))
    assert seen == {HALVES[precision]}
    assert {tensor.dtype for tensor in (*outputs, *model.parameters())} == {torch.float32}


@pytest.mark.parametrize("family", DETECTORS)
@pytest.mark.parametrize("precision", HALVES)
def test_zero_offsets_decode_to_fp32s_boxes_on_a_large_canvas(build, precision):
    updater, _ = build(f"precision={precision}")
    model = updater.model.eval()
    for weight in model.parameters():
        nn.init.zeros_(weight)
    batch = {"images": torch.zeros(1, 800, 1344, 3, dtype=torch.uint8, device=updater.device)}
    with torch.no_grad():
        expected, _ = model.scored_boxes(model.forward_batch(batch))
        with updater.precision.autocast():
            boxes, _ = model.scored_boxes(model.forward_batch(batch))
    assert torch.equal(boxes, expected)
    assert boxes.max() > 1000
