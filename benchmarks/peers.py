"""halfstep against the plain loop, Lightning, Accelerate and Ultralytics, a process each."""

import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import harmonic_mean, median
from typing import NamedTuple

import torch

from benchmarks.generated_files import write_shapes, write_textures, write_yolo
from benchmarks.loops import WARM_UP_SHARE
from benchmarks.measuring import REPOSITORY, Bench, Row, in_turn, run_module
from halfstep.data.readers.detection import Source, read_detection
from halfstep.engine.logging.metrics_log import read_rows

_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
_AP50_TO_REACH = 0.55
_TRIVIAL_STEPS = 6_000


class Pace(NamedTuple):
    images_per_second: float
    peak_gib: float
    extras_gib: float = 0  # the EMA, the image cache and one checkpoint copy


def our_pace(bench: Bench, keys: Sequence[str], steps: int) -> Pace:
    """With every default: EMA, clipping, logging and the guarantees."""
    run = bench.new_folder()
    length = (
        "epochs=999",
        "evaluate_every_epochs=999",
        "evaluate_at_start=false",
        "log_every_steps=1",
        f"stop_after={steps}",
    )
    files = ("plots=false", "checkpoint.keep=0", f"run_dir={run}")
    done = bench.run_on_device(["halfstep", "train", *keys, *length, *files])
    paces = [row["images_per_second"] for row in read_rows(run)][
        max(1, int(WARM_UP_SHARE * steps)) :
    ]
    file = run / "checkpoints" / "last.pt"
    ema = sum(
        each.nbytes
        for each in torch.load(file, weights_only=True, mmap=True).get("ema", {}).values()
    )
    cache = sum(
        int(mib.replace(",", "")) << 20 for mib in re.findall(r"in memory \((\S+) MiB", done.output)
    )
    extras = (ema + cache + file.stat().st_size) / 2**30
    file.unlink()
    return Pace(harmonic_mean(paces), done.peak_gib, extras)


def peer_pace(bench: Bench, loop: str, keys: Sequence[str], steps: int) -> Pace:
    done = bench.run_on_device(
        ["benchmarks.loops", loop, steps, *keys], bench.peers_python, _OFFLINE
    )
    batch_size = int(dict(key.split("=", 1) for key in keys)["batch_size"])
    return Pace(batch_size / done.answer, done.peak_gib)


def pace_row(name: str, ours: list[Pace], other: list[Pace], at_least: float | None) -> Row:
    paces = [[each.images_per_second for each in side] for side in (ours, other)]
    peaks = [median(each.peak_gib for each in side) for side in (ours, other)]
    return Row(name, "images/s", paces[0], paces[1], at_least, peak_gib=peaks)


def _recipes(bench: Bench) -> dict[str, list[str]]:
    boxes = f"data.root={bench.bccd or write_shapes(bench.new_folder(), bench.pick(200, 16))}"
    images = f"data.root={write_textures(bench.new_folder(), bench.pick(2560, 128))}"
    recipes = {
        "YOLOv3-tiny": ["model=yolov3_tiny", boxes, "image_size=256", "batch_size=8"],
        "SSD": ["model=ssd", boxes, "image_size=256", "batch_size=8"],
        "MoCo": ["model=moco", images, "model.width=16", "batch_size=128"],
        "Faster R-CNN": [
            "model=faster_rcnn",
            boxes,
            "model.backbone=resnet18",
            "image_size=320",
            "batch_size=2",
        ],
    }
    return {
        name: [*keys, "device=cpu", *bench.pick([], ["image_size=32"])]
        for name, keys in recipes.items()
    }


def fp32(bench: Bench) -> Iterator[Row]:
    steps = bench.pick(20, 3)
    for name, keys in list(_recipes(bench).items())[: bench.pick(None, 1)]:
        loops = [
            "plain",
            *(("lightning", "accelerate") if name == "YOLOv3-tiny" and bench.peers_python else ()),
        ]
        ours, *others = in_turn(
            bench.pick(3, 1),
            partial(our_pace, bench, keys, steps),
            *(partial(peer_pace, bench, loop, keys, steps) for loop in loops),
        )
        yield pace_row(
            f"{name}, fp32 / the plain loop", ours, others[0], 1 if name == "Faster R-CNN" else 1.1
        )
        for loop, paces in zip(loops[1:], others[1:], strict=True):
            yield pace_row(f"{name}, fp32 / {loop.capitalize()}", ours, paces, None)
        yield Row(
            f"{name}, peak less the extras / the plain loop's",
            "GiB",
            [each.peak_gib - each.extras_gib for each in ours],
            [each.peak_gib for each in others[0]],
            at_most=1,
        )


def fp16(bench: Bench) -> Iterator[Row]:
    for name, recipe in _recipes(bench).items():
        keys = [*recipe, "precision=fp16"]
        yield pace_row(
            f"{name}, fp16 / stock CPU autocast",
            [our_pace(bench, keys, bench.pick(12, 3))],
            [peer_pace(bench, "plain", keys, 3)],
            8,
        )


def memory(bench: Bench) -> Iterator[Row]:
    keys = ["model=yolov3_tiny", "precision=fp16", "image_size=96", "batch_size=4", "device=cpu"]
    long, short = (our_pace(bench, keys, bench.pick(30, 2) * times).peak_gib for times in (10, 1))
    yield Row("Peak memory: 300 steps / 30", "GiB", [long], [short], at_most=1.05)


def overhead(bench: Bench) -> Iterator[Row]:
    """Above the fastest round of the plain loop, which logs nothing."""

    def microseconds(loop: str) -> float:
        arguments = ["benchmarks.loops", loop, bench.pick(_TRIVIAL_STEPS, 60), "trivial"]
        return 1e6 * float(run_module(arguments, bench.peers_python, _OFFLINE).answer)

    peers = ["accelerate", "lightning"] if bench.peers_python else []
    bare, ours, *others = in_turn(
        bench.pick(3, 1), *(partial(microseconds, loop) for loop in ("plain", "halfstep", *peers))
    )
    yield Row("A trivial model's update / the plain loop's", "µs", ours, bare)
    for peer, times in zip(peers, others, strict=True):
        above = [[each - min(bare) for each in side] for side in (ours, times)]
        yield Row(
            f"Overhead per update / {peer.capitalize()}'s", "µs", above[0], above[1], at_most=1
        )


def accuracy(bench: Bench) -> Iterator[Row]:
    if not (bench.bccd and bench.peers_python):
        print("Time to accuracy is left out: it needs --bccd and --peers-python.")
        return
    data = write_yolo(read_detection(Source(str(bench.bccd))), bench.new_folder()) / "data.yaml"
    run, start = bench.new_folder(), time.perf_counter()
    command = [
        sys.executable,
        "train.py",
        "model=yolov3_tiny",
        f"data.root={bench.bccd}",
        "image_size=256",
        "epochs=10",
        "device=cpu",
        f"run_dir={run}",
    ]
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.DEVNULL) as training:
        while not any(row.get("val/ap50", 0) >= _AP50_TO_REACH for row in read_rows(run)):
            if training.poll() is not None:
                raise RuntimeError(f"halfstep ended below AP50 {_AP50_TO_REACH}.")
            time.sleep(0.2)
        ours = time.perf_counter() - start
        training.send_signal(signal.SIGTERM)
    other = run_module(
        ["benchmarks.with_ultralytics", data, _AP50_TO_REACH, bench.new_folder()],
        bench.peers_python,
        _OFFLINE,
    )
    whose = "Ultralytics" if other.answer else "Ultralytics' whole run, which stayed below it"
    yield Row(
        f"Time to AP50 {_AP50_TO_REACH} on BCCD / {whose}",
        "s",
        [ours],
        [other.seconds],
        at_most=1 / 3,
    )
