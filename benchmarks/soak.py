"""Kill a run at random moments, resume it each time, and compare it with an unbroken run.

python -m benchmarks.soak [--kills 50]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

_RECIPE = (
    *("model=yolov3_tiny", "precision=fp16", "accumulation=x2", "image_size=64", "batch_size=4"),
    *("data.generated.train_images=11", "data.generated.val_images=4", "data.augment.mosaic=0.5"),
    *(
        "freeze=gradual",
        "checkpoint.every_steps=2",
        "deterministic=true",
        "resume=auto",
        "plots=false",
    ),
)
_TIMINGS = ("images_per_second", "peak_memory_gib")


class Report(NamedTuple):
    kills: int
    kills_during_a_save: int
    differences: list[str]


def soak(train: Sequence[str], folder: Path, kills: int, seed: int = 0) -> Report:
    draw = random.Random(seed)
    unbroken, broken = folder / "unbroken", folder / "broken"
    recipe = [*train, *_RECIPE, f"epochs={2 * kills + 4}"]
    subprocess.run([*recipe, f"run_dir={unbroken}"], check=True, stdout=subprocess.DEVNULL)
    killed = during_a_save = 0
    while killed < kills:
        command = [*recipe, f"run_dir={broken}", f"workers={draw.choice([0, 2])}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            _wait_for_a_random_moment(process, broken, draw)
            process.kill()
        if process.returncode > 0:
            raise RuntimeError(f"A resume failed with exit status {process.returncode}.")
        if process.returncode == 0:
            break
        killed += 1
        during_a_save += _is_saving(broken)
    subprocess.run([*recipe, f"run_dir={broken}"], check=True, stdout=subprocess.DEVNULL)
    return Report(killed, during_a_save, _differences(broken, unbroken))


def _wait_for_a_random_moment(
    process: "subprocess.Popen[str]", run: Path, draw: random.Random
) -> None:
    """Counted from the start-up summary and in steps, so that it suits any machine's speed."""
    assert process.stdout
    process.stdout.readline()
    rows = run / "metrics.jsonl"
    changes_left, waits_for_a_save = draw.randrange(7), draw.random() < 0.3
    size = None
    while process.poll() is None and (
        changes_left > 0 or (waits_for_a_save and not _is_saving(run))
    ):
        size, earlier = rows.stat().st_size if rows.exists() else 0, size
        changes_left -= earlier not in (None, size)
        time.sleep(0.001)
    time.sleep(draw.uniform(0, 0.02))


def _is_saving(run: Path) -> bool:
    return any((run / "checkpoints").glob("*.partial"))


def _differences(actual: Path, expected: Path) -> list[str]:
    differences = [] if _rows(actual) == _rows(expected) else ["metrics.jsonl"]
    for name in ("last.pt", "best.pt"):
        first, second = (
            torch.load(run / "checkpoints" / name, weights_only=True) for run in (actual, expected)
        )
        for part in ("step", "model", "ema", "optimizer", "loss_scale"):
            try:
                torch.testing.assert_close(first[part], second[part], rtol=0, atol=0)
            except AssertionError:
                differences.append(f"{part} in {name}")
    return differences


def _rows(run: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{name: row[name] for name in row if name not in _TIMINGS} for row in rows]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        train = [sys.executable, "-m", "halfstep", "train"]
        report = soak(train, Path(folder), options.kills, options.seed)
    print(f"{report.kills} kills, {report.kills_during_a_save} of them during a save.")
    print(f"Differences from the unbroken run: {', '.join(report.differences) or 'none'}.")
    return int(bool(report.differences) or report.kills < options.kills)


if __name__ == "__main__":
    sys.exit(main())
