from functools import partial

import pytest

from tests.small_models import FAMILIES, build_family


@pytest.fixture(params=[name for name in FAMILIES if name != "yolov3_spp"])
def family(request):
    return request.param


@pytest.fixture
def build(family, device_name, narrow_models):
    return partial(build_family, family, device=device_name)
