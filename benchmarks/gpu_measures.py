"""The speed targets on a GPU."""

from collections.abc import Iterator

from benchmarks.generated_files import write_shapes
from benchmarks.measuring import Bench, Row
from benchmarks.peers import our_pace, pace_row, peer_pace
from halfstep.data.image_files import Size

_CIFAR_IMAGES = 50_000


def _keys(bench: Bench, *keys: str) -> list[str]:
    # The plain loop's fp16 is very slow on a CPU.
    precision = "precision=fp32" if bench.device == "cpu" else "precision=fp16"
    small = bench.pick([], ["image_size=32", "batch_size=2", "workers=0"])
    return [f"device={bench.device}", precision, "compile=false", *keys, *small]


def _yolo_keys(bench: Bench) -> list[str]:
    root = bench.scratch / "square"
    if not root.exists():
        write_shapes(root, bench.pick(1280, 8), Size(512, 512))
    return _keys(
        bench,
        f"model={bench.pick('yolov3', 'yolov3_tiny')}",
        f"data.root={root}",
        "image_size=416",
        "batch_size=64",
    )


def yolo(bench: Bench) -> Iterator[Row]:
    steps = bench.pick(60, 3)
    for name, cache in (("streamed from JPEG files", "false"), ("cached", "true")):
        keys = [*_yolo_keys(bench), f"data.cache={cache}"]
        ours, plain = our_pace(bench, keys, steps), peer_pace(bench, "plain", keys, steps)
        target = 1.5 if cache == "false" else None
        yield pace_row(f"YOLOv3 at 416 px, {name} / the plain AMP loop", [ours], [plain], target)
        yield Row("The same / 1,200", "images/s", [ours.images_per_second], [1200], at_least=1)


def faster_rcnn(bench: Bench) -> Iterator[Row]:
    root, steps = write_shapes(bench.new_folder(), bench.pick(320, 8)), bench.pick(40, 3)
    keys = _keys(bench, "model=faster_rcnn", f"data.root={root}", "image_size=1088", "batch_size=8")
    if bench.quick:
        keys += ["model.backbone=resnet18", "model.width=4", "model.anchor_sizes=[4,8,16,32]"]
        keys += ["model.train_proposals=8", "model.sampled_rois=8"]
    yield pace_row(
        "Faster R-CNN, fp16 / torchvision's in the plain AMP loop",
        [our_pace(bench, keys, steps)],
        [peer_pace(bench, "plain", keys, steps)],
        1.2,
    )


def moco(bench: Bench) -> Iterator[Row]:
    """The recipe's model and batch, on generated images of CIFAR's size."""
    keys = _keys(
        bench,
        "experiment=moco_cifar10",
        "data.name=images",
        f"data.generated.train_images={bench.pick(5120, 16)}",
        f"model.width={bench.pick(64, 4)}",
        "workers=0",
    )
    pace = our_pace(bench, keys, bench.pick(100, 3))
    yield Row(
        "An epoch of MoCo's CIFAR-10 recipe / 2 s",
        "s",
        [_CIFAR_IMAGES / pace.images_per_second],
        [2],
        at_most=1,
    )


def compiled(bench: Bench) -> Iterator[Row]:
    pace = our_pace(bench, [*_yolo_keys(bench), "compile=reduce-overhead"], bench.pick(60, 3))
    yield Row(
        "YOLOv3 with CUDA graphs / 1,200", "images/s", [pace.images_per_second], [1200], at_least=1
    )


MEASURES = {measure.__name__: measure for measure in (yolo, faster_rcnn, moco, compiled)}
