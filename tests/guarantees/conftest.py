import pytest
import torch

from halfstep.commands.assembly import build_plan, build_updater
from halfstep.commands.families import prepare_workload
from halfstep.config.arguments import parse_arguments
from halfstep.config.request import read_request
from halfstep.data.loader import load
from halfstep.engine.device import choose_device, set_up
from tests.small_models import FAMILIES
from tests.support import TINY_RUN


@pytest.fixture(params=[name for name in FAMILIES if name != "yolov3_spp"])
def family(request):
    return request.param


@pytest.fixture(autouse=True)
def exact_fp32(monkeypatch):
    """A GPU's default TF32 convolutions are too coarse to compare to 1e-5."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def build(family, device_name, narrow_models):
    """Keys → the family's updater and training batches, as the train command builds them."""

    def build(*keys):
        typed = parse_arguments([*TINY_RUN, *FAMILIES[family], *keys])
        config = read_request(typed).new_run
        device = choose_device(device_name)
        config.device = str(device)
        set_up(device, deterministic=True)
        workload = prepare_workload(config)
        plan = build_plan(config, workload.order.steps_per_epoch)
        batches = list(load(workload.training, range(2), workers=0, device=device))
        return build_updater(config, workload.model, plan), batches

    return build
