from functools import partial

import pytest
import torch

from tests.small_models import FAMILIES, build_family


@pytest.fixture(params=[name for name in FAMILIES if name != "yolov3_spp"])
def family(request):
    return request.param


@pytest.fixture(autouse=True)
def exact_fp32(monkeypatch):
    """A GPU's default TF32 convolutions are too coarse to compare to 1e-5."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def build(family, device_name, narrow_models):
    return partial(build_family, family, device=device_name)
