"""Guarantee 2."""

import math

import pytest
from torch import nn

from tests.support import assert_identical, state_of


def first_convolution(model):
    return next((n, each) for n, each in model.named_modules() if isinstance(each, nn.Conv2d))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_forward_overflow_is_skipped_and_named(build, precision):
    updater, batches = build(f"precision={precision}", "accumulation=x2")
    updater.update(batches[0], 0)
    before = state_of(updater)
    name, layer = first_convolution(updater.model)
    layer.register_forward_hook(lambda module, inputs, output: output * math.inf)

    outcome = updater.update(batches[1], 1)

    assert outcome.skipped_for == f"the output of {name}"
    assert outcome.retries == 0
    assert_identical(state_of(updater), before)
    assert all(weight.grad is None for weight in updater.model.parameters())


@pytest.mark.parametrize("optimizer", ["adamw", "sam"])
def test_a_retried_update_equals_one_that_never_overflowed(build, optimizer):
    keys = ("precision=fp16", "accumulation=x2", f"optimizer={optimizer}")
    retried, batches = build(*keys, f"precision.loss_scale.initial={2**24}")
    outcome = retried.update(batches[0], 0)
    assert outcome.retries > 0
    assert outcome.skipped_for is None

    clean, _ = build(*keys, f"precision.loss_scale.initial={outcome.loss_scale}")
    assert clean.update(batches[0], 0) == outcome._replace(retries=0)
    clean.loss_scale.clean_updates = 0
    assert_identical(state_of(retried), state_of(clean))


def test_a_backward_overflow_stops_at_the_floor_and_keeps_the_scale(build):
    updater, batches = build("precision=fp16", "precision.loss_scale.floor=16")
    updater.update(batches[0], 0)
    before = state_of(updater)
    name, layer = first_convolution(updater.model)
    layer.weight.register_hook(lambda gradient: gradient * math.inf)

    outcome = updater.update(batches[1], 1)

    assert outcome.loss_scale <= 16
    assert outcome.skipped_for == f"the gradient of {name}.weight"
    assert_identical(state_of(updater), before)
