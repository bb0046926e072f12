"""Test the guarantees on a GPU, measure its speed, and write one report. Needs no network."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from benchmarks.generated_files import write_shapes
from benchmarks.measuring import REPOSITORY, Bench, Row, describe_machine, write_report
from benchmarks.peers import our_pace, pace_row, peer_pace
from halfstep.data.image_files import Size
from halfstep.errors import InputError

_SECONDS_FOR_TESTS = 200
_SECONDS_BEFORE_LAST_START = 370  # so that the whole check stays under 8 minutes
_CIFAR_IMAGES = 50_000


def guarantees(bench: Bench) -> tuple[bool, str]:
    # The test of several processes runs on CPUs whatever the device, and `make test` has it.
    tests = ["tests/guarantees", "--ignore", "tests/guarantees/test_hardware_keeps_the_recipe.py"]
    tests = bench.pick(
        [*tests, *(["-n", "4"] if find_spec("xdist") else [])], ["tests/engine/test_schedule.py"]
    )
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        f"--device={bench.device}",
        *tests,
    ]
    try:
        done = subprocess.run(
            command, cwd=REPOSITORY, capture_output=True, text=True, timeout=_SECONDS_FOR_TESTS
        )
    except subprocess.TimeoutExpired:
        return False, f"The tests did not end within {_SECONDS_FOR_TESTS} s."
    return done.returncode == 0, (done.stdout + done.stderr)[-20_000:]


def _keys(bench: Bench, *keys: str) -> list[str]:
    small = bench.pick([], ["image_size=32", "batch_size=2", "workers=0", "precision=fp32"])
    return [f"device={bench.device}", "precision=fp16", "compile=false", "workers=8", *keys, *small]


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
    keys, steps = _yolo_keys(bench), bench.pick(60, 3)
    ours = our_pace(bench, keys, steps)
    yield pace_row(
        "YOLOv3 at 416 px, fp16 / the plain AMP loop",
        [ours],
        [peer_pace(bench, "plain", keys, steps)],
        1.5,
    )
    yield Row("The same / 1,200", "images/s", [ours.images_per_second], [1200], at_least=1)


def faster_rcnn(bench: Bench) -> Iterator[Row]:
    root, steps = write_shapes(bench.new_folder(), bench.pick(320, 8)), bench.pick(40, 3)
    keys = _keys(bench, "model=faster_rcnn", f"data.root={root}", "image_size=1088", "batch_size=8")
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
        "data.generated.train_images=5120",
        "model.width=64",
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
    pace = our_pace(bench, [*_yolo_keys(bench), "compile=reduce-overhead"], 60)
    yield Row(
        "YOLOv3 with CUDA graphs / 1,200", "images/s", [pace.images_per_second], [1200], at_least=1
    )


MEASURES = {measure.__name__: measure for measure in (yolo, faster_rcnn, moco, compiled)}


def main(arguments: Sequence[str] | None = None) -> int:
    """Fails if a test or a measurement fails, but not for a missed target."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="*", choices=MEASURES, default=list(MEASURES))
    parser.add_argument(
        "--quick", action="store_true", help="tiny sizes, whose figures mean nothing"
    )
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu-check.json"))
    options, started = parser.parse_args(arguments), time.monotonic()
    try:
        machine = describe_machine(options.device)
    except InputError:
        parser.error("PyTorch finds no GPU here. `make test` and `make bench` need none.")
    rows: list[Row] = []
    failures, left_out = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), options.device, options.quick)
        passed, tests = guarantees(bench)
        print(tests, flush=True)
        for name in options.only:
            try:
                if time.monotonic() - started > _SECONDS_BEFORE_LAST_START:
                    left_out.append(name)
                else:
                    rows += MEASURES[name](bench)
            except RuntimeError as error:
                failures[name] = str(error)
    facts = {
        "machine": machine,
        "guarantees_hold": passed,
        "tests": tests,
        "failures": failures,
        "left_out_for_time": left_out,
    }
    print(machine, write_report(rows, options.out, **facts), *failures.values(), sep="\n")
    print(f"Left out for time: {', '.join(left_out) or 'nothing'}. Wrote {options.out}")
    return int(not passed or bool(failures))


if __name__ == "__main__":
    sys.exit(main())
