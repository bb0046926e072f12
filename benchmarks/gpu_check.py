"""Test the guarantees on a GPU, measure its speed, and write one report. Needs no network."""

# This module imports only the standard library, so that it can name the packages that are missing.
import argparse
import re
import sys
import tomllib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

_PYPROJECT = Path(__file__).resolve().parents[1] / "pyproject.toml"

# Each stage's limit in seconds. The tests come first, and the rest are measures.
_LIMITS = {"guarantees": 300, "yolo": 240, "faster_rcnn": 120, "moco": 60, "compiled": 270}
_SIMULATION_SLOWDOWN = 12


def missing_packages() -> list[str]:
    """The requirements, of halfstep and of its tests, that this Python has no version of."""
    project = tomllib.loads(_PYPROJECT.read_text(encoding="utf-8"))["project"]
    missing = []
    for requirement in [*project["dependencies"], "pytest"]:
        try:
            metadata.version(re.split(r"[^\w.-]", requirement)[0])
        except metadata.PackageNotFoundError:
            missing.append(requirement)
    return missing


def _parser() -> argparse.ArgumentParser:
    measures = list(_LIMITS)[1:]
    parser = argparse.ArgumentParser(description=__doc__)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", default="cuda")
    where.add_argument(
        "--simulate", action="store_true", help="use the tests' simulated device, at tiny sizes"
    )
    parser.add_argument(
        "--only", nargs="*", choices=measures, default=measures, help="the measures to take"
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="a few tests, and sizes too small to measure",
    )
    parser.add_argument("--limit", type=float, help="seconds for each stage, instead of its own")
    parser.add_argument("--out", type=Path, help="the report's file (default: under outputs/)")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Fails if a stage fails or runs out of time, but not for a missed target."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if missing := missing_packages():
        parser.error(
            f"{sys.executable} lacks {', '.join(missing)}. Install them, or run `make setup`."
        )

    from benchmarks.gpu_stages import run_stages
    from halfstep.errors import InputError

    slowdown = _SIMULATION_SLOWDOWN if options.simulate else 1
    stages = ["guarantees", *options.only]
    limits = {name: options.limit or slowdown * _LIMITS[name] for name in stages}
    name = "gpu-check-simulated.json" if options.simulate else "gpu-check.json"
    file = options.out or Path("outputs", name)
    try:
        passed = run_stages(
            limits, file, options.device, quick=options.quick, simulate=options.simulate
        )
    except InputError as error:
        parser.error(str(error))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
