import pytest
import torch
from torch import nn
from torchvision.models.detection import FasterRCNN, fasterrcnn_resnet50_fpn
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from halfstep.engine.checkpoint.transfer import load_initial_weights
from halfstep.engine.checkpoint.weight_sources import Weights
from halfstep.models.detector import DataProfile
from halfstep.models.faster_rcnn import FasterRcnn


def build(backbone, classes, norm="frozen", image_size=800):
    unset = {"backbone": backbone, "finest_stride": None, "anchor_sizes": None}
    fitted = FasterRcnn.fit_settings(unset, DataProfile(image_size, torch.ones(1, 2), {}))
    common = {"width": 64, "stem": "standard", "sampled_anchors": 256, "nms_iou": 0.5}
    return FasterRcnn(classes, backbone, norm=norm, max_detections=100, **common, **fitted)


def test_the_default_has_torchvisions_keys_and_takes_its_published_names():
    with torch.device("meta"):
        ours = build("resnet50", [str(n) for n in range(90)], norm="live")
        theirs = fasterrcnn_resnet50_fpn(weights_backbone=None)
    shapes = [{name: each.shape for name, each in m.state_dict().items()} for m in (ours, theirs)]
    assert shapes[0] == shapes[1]
    for old in (
        "rpn.head.conv.weight",
        "backbone.fpn.inner_blocks.3.bias",
        "rpn.head.cls_logits.bias",
    ):
        assert ours.current_name(old) in shapes[0]


@pytest.fixture(scope="module")
def twins():
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    theirs = FasterRCNN(backbone, num_classes=3, min_size=96, max_size=128)
    for name, buffer in backbone.named_buffers():
        if name.endswith(".weight"):
            nn.init.uniform_(buffer, 0.4, 0.9)
    ours = build("resnet18", ["a", "b"])
    assert load_initial_weights(ours, Weights("", theirs.state_dict()), ours.classes).fresh == []
    images = torch.randint(256, (2, 96, 128, 3), dtype=torch.uint8)
    return ours, theirs, images, list(images.permute(0, 3, 1, 2) / 255)


def test_detections_equal_torchvisions(twins):
    ours, theirs, images, their_images = twins
    batch = {
        "images": images,
        "frames": torch.tensor([[0.0, 0, 128, 96]] * 2),
        "scales": torch.ones(2, 2),
    }
    with torch.no_grad():
        for found, expected in zip(
            ours.eval().predict(batch, 0.05), theirs.eval()(their_images), strict=True
        ):
            assert len(found.boxes) > 20
            torch.testing.assert_close(found.scores, expected["scores"], atol=1e-5, rtol=0)
            # Equal scores may come in either order.
            rows = [
                torch.column_stack([boxes, labels])
                for boxes, labels in (
                    (found.boxes, found.labels + 1),
                    (expected["boxes"], expected["labels"]),
                )
            ]
            assert torch.cdist(*rows, p=torch.inf).amin(dim=1).max() < 0.01


def test_the_proposal_losses_equal_torchvisions_when_the_sample_is_full(twins):
    ours, theirs, images, their_images = twins
    boxes = torch.tensor([[[10.0, 10, 60, 50]], [[40, 30, 120, 90]]])
    targets = [{"boxes": each, "labels": torch.tensor([2])} for each in boxes]
    with torch.no_grad():
        torch.manual_seed(1)
        sums, count, _ = ours.train().losses(
            {"images": images, "boxes": boxes, "labels": torch.ones(2, 1).long()}
        )
        # Their input transform draws too, so the seed is set after it.
        with theirs.rpn.register_forward_pre_hook(lambda *_: torch.manual_seed(1) and None):
            expected = theirs.train()(their_images, targets)
    torch.testing.assert_close(sums["proposal_objectness"] / count, expected["loss_objectness"])
    torch.testing.assert_close(sums["proposal_box"] / count, expected["loss_rpn_box_reg"])


def test_defaults_follow_the_image_size():
    with torch.device("meta"):
        small = build("resnet18", ["a"], image_size=320)
    assert small.rpn.anchor_generator.sizes == ((25.6,), (51.2,), (102.4,), (204.8,))
    assert small.roi_heads.fg_bg_sampler.batch_size_per_image == 82
