import pytest
import torch

from halfstep.commands.assembly import build_plan, build_updater
from halfstep.commands.detection import prepare_detection
from halfstep.config.arguments import parse_arguments
from halfstep.config.request import read_request
from halfstep.engine.device import choose_device, set_up
from tests.support import TINY_RUN


@pytest.fixture(params=["yolov3", "yolov3_tiny", "yolov3_spp"])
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
        typed = parse_arguments([*TINY_RUN, f"model={family}", *keys])
        config = read_request(typed).new_run
        device = choose_device(device_name)
        config.device = str(device)
        set_up(device, deterministic=True)
        torch.manual_seed(0)
        workload = prepare_detection(config, None, None)
        plan = build_plan(config, workload.order.steps_per_epoch)
        return build_updater(config, workload.model, plan), workload.training

    return build
