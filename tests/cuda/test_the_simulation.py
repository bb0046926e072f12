"""The simulated device catches what it claims to, and computes what a CPU does."""

import gc

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

from tests.simulated_cuda import OUT_OF_MEMORY_ERRORS, counts, memory, simulate, why_unsupported


def gradients_agree_with_the_cpus():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
    images, found = torch.randn(2, 3, 8, 8), []
    for device in ("cpu", "cuda"):
        loss = model.to(device)(images.to(device)).square().sum()
        assert loss.device.type == device
        found.append([each.cpu() for each in torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*found)


def mixed_devices_are_refused():
    values = torch.ones(3, device="cuda")
    assert (values + torch.tensor(2)).tolist() == [3, 3, 3]
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3)[values.long()]
    with pytest.raises(TypeError):
        values.numpy()


def a_fused_optimizer_needs_one_layout():
    weight = nn.Parameter(torch.ones(2, 3, 2, 2, device="cuda"))
    weight.grad = torch.ones_like(weight, memory_format=torch.channels_last)
    with pytest.raises(RuntimeError, match="layout"):
        torch.optim.SGD([weight], fused=True).step()


def syncs_are_counted():
    values = torch.arange(3.0, device="cuda")
    waiting = [
        lambda: values.sum().item(),
        values.tolist,
        values.nonzero,
        lambda: values[values > 0],
        lambda: torch.tensor([1.0], device="cuda"),
        torch.cuda.synchronize,
    ]
    not_waiting = [
        lambda: values.masked_fill(values > 0, 1),
        lambda: values[values.long()],
        lambda: torch.ones(3).pin_memory().to("cuda", non_blocking=True),
    ]
    for action in waiting + not_waiting:
        counts.reset()
        action()
        assert counts.syncs.total() == (action in waiting)


def nondeterministic_kernels_are_refused_when_asked():
    images = torch.ones(1, 1, 5, 5, device="cuda", requires_grad=True)
    F.adaptive_avg_pool2d(images, 2).sum().backward()
    torch.use_deterministic_algorithms(True)
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        F.adaptive_avg_pool2d(images, 2).sum().backward()


def the_device_has_its_own_generator():
    torch.cuda.manual_seed(1)
    host_state, first = torch.get_rng_state(), torch.rand(4, device="cuda").tolist()
    assert torch.equal(torch.get_rng_state(), host_state)
    assert torch.rand(4, device="cuda").tolist() != first
    torch.cuda.manual_seed(1)
    assert torch.rand(4, device="cuda").tolist() == first


def memory_is_capped_and_given_back():
    gc.disable()  # Memory must come back with the last reference, as on a GPU.
    for error, (kind, _) in OUT_OF_MEMORY_ERRORS.items():
        with memory.capped(6 * 1024, error):
            values = torch.ones(1024, device="cuda")
            view = values[:2]
            with pytest.raises(kind):
                values + 1
            del values
            assert memory.used == torch.cuda.memory_allocated() == 4096
            del view
            assert memory.used == 0
    assert memory.refusals == len(OUT_OF_MEMORY_ERRORS)


@pytest.mark.parametrize(
    "check",
    [
        gradients_agree_with_the_cpus,
        mixed_devices_are_refused,
        a_fused_optimizer_needs_one_layout,
        syncs_are_counted,
        nondeterministic_kernels_are_refused_when_asked,
        the_device_has_its_own_generator,
        memory_is_capped_and_given_back,
    ],
)
def test_the_device(check):
    simulate(check)


def dtypes_under_autocast():
    full = torch.ones(1, 2, 2, 2, device="cuda")
    half = full.half()
    # Set directly, since torch.autocast switches itself off where it finds no GPU.
    backend = "cuda" if torch._C._get_privateuse1_backend_name() != "simulated" else "simulated"
    torch.set_autocast_dtype(backend, torch.float16)
    torch.set_autocast_enabled(backend, True)
    try:
        results = [
            *(F.conv2d(full, full), full @ full, F.relu(half), F.max_pool2d(half, 2), half + full),
            *(half.exp(), half.sum(), half.softmax(1), half**2, half.mean(), half.sigmoid()),
            *(F.interpolate(half, scale_factor=2), F.mse_loss(half, half), half.atan2(full)),
        ]
    finally:
        torch.set_autocast_enabled(backend, False)
    return [each.dtype for each in results]


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")
def test_autocast_casts_as_cudas_own_does():
    with FakeTensorMode():
        expected = dtypes_under_autocast()
    assert set(expected) == {torch.float16, torch.float32}
    assert simulate(dtypes_under_autocast) == expected


def test_a_torch_without_the_private_apis_is_named(monkeypatch):
    monkeypatch.delattr(torch._C, "_acc", raising=False)
    assert "_acc" in why_unsupported()
    with pytest.raises(pytest.skip.Exception, match="private APIs"):
        simulate(print)
