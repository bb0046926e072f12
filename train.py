"""Train a model: `python train.py model=yolov3 precision=fp16`. See `python train.py --help`."""

# Hydra's shell completion serves only scripts that hold the words @hydra.main, as this now does.

import sys

from halfstep.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
