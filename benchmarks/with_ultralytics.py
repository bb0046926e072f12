"""Train Ultralytics' yolov3-tiny until it reaches an AP50, offline. Prints whether it did.

python -m benchmarks.with_ultralytics DATA_YAML AP50 SCRATCH_FOLDER
"""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import matplotlib
import torch

TUNED = {
    "imgsz": 256,
    "batch": 8,
    "nbs": 8,
    "mosaic": 0,
    "warmup_epochs": 1,
    "flipud": 0.5,
    "epochs": 10,
}


def main(data: str, goal: float, scratch: Path) -> None:
    threads = torch.get_num_threads()
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(scratch))
    from ultralytics import YOLO, settings, utils

    settings.update(sync=False)
    # Its offline switch does not cover the download of a font.
    shutil.copy(
        Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"),
        utils.USER_CONFIG_DIR / "Arial.ttf",
    )

    def leave_once_reached(trainer: Any) -> None:
        if trainer.metrics["metrics/mAP50(B)"] >= goal:
            print("\ntrue", flush=True)
            os._exit(0)

    model = YOLO("yolov3-tiny.yaml")
    model.add_callback(
        "on_train_start", lambda _: torch.set_num_threads(threads)
    )  # It leaves a core idle.
    model.add_callback("on_fit_epoch_end", leave_once_reached)
    model.train(
        data=data,
        device="cpu",
        pretrained=False,
        cache="ram",
        plots=False,
        project=str(scratch),
        **TUNED,
    )
    print("\nfalse")


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), Path(sys.argv[3]))
