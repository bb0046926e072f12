"""Takes the release from git history, and has it write its files once per test session."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from filelock import FileLock

from tests.release.user_code import MODEL_YAML
from tests.support import REPOSITORY, write_images, write_voc

RELEASE = "4e89ae0"
_PACKAGE_FOLDERS = ("halfstep", "conf", "data", "engine", "models")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The `folder` that the release worked in, and each entry of its release.json."""
    base = tmp_path_factory.getbasetemp()
    # Under xdist, each worker's folder lies inside the session's.
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "release"
    folder, log = root / "work", root / "output.log"
    with FileLock(root.with_suffix(".lock")):
        if not log.exists():
            _check_out(root / "source")
            _write_inputs(folder)
            _run_release(root / "source", folder, log)
    assert (folder / "release.json").exists(), f"The release failed:\n{log.read_text()}"
    return SimpleNamespace(folder=folder, **json.loads((folder / "release.json").read_text()))


@pytest.fixture
def workspace(release, tmp_path, monkeypatch):
    """Work in a new folder that has the release's inputs, and delete its large files afterwards."""
    folder = tmp_path / "work"
    shutil.copytree(release.folder / "conf", folder / "conf")
    (folder / "inputs").symlink_to(release.folder / "inputs")
    monkeypatch.chdir(folder)
    monkeypatch.setattr("halfstep.commands.evaluate.draw_plots", lambda *_: [])  # They are slow.
    yield
    for checkpoint in folder.glob("*/checkpoints/*.pt"):
        checkpoint.unlink()


def _check_out(target):
    if not shutil.which("git"):
        pytest.skip(f"needs git, to take the release ({RELEASE}) from the history")
    git = ["git", "-C", REPOSITORY]
    if subprocess.run([*git, "cat-file", "-e", RELEASE], capture_output=True).returncode:
        pytest.skip(f"needs the release ({RELEASE}) in the git history; try git fetch --unshallow")
    target.mkdir(parents=True)
    archive = subprocess.check_output([*git, "archive", RELEASE, *_PACKAGE_FOLDERS])
    subprocess.run(["tar", "-x", "-C", target], input=archive, check=True)


def _write_inputs(folder):
    (folder / "conf/model").mkdir(parents=True)
    (folder / "conf/model/mine.yaml").write_text(MODEL_YAML)
    inputs = folder / "inputs"
    write_voc(inputs / "unsplit_boxes", count=10)
    write_images(inputs / "unsplit_classes", {"a": 5, "b": 5})
    write_voc(inputs / "boxes/train", count=2)
    write_voc(inputs / "boxes/val", count=1)
    write_images(inputs / "classes", {"train/a": 4, "train/b": 4, "val/a": 1, "val/b": 1})
    shutil.copy(REPOSITORY / "tests/fixtures/every_layer.cfg", inputs / "net.cfg")


def _run_release(source, folder, log):
    # The release comes first on the path, so that only `tests` is taken from today's tree.
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(source), str(REPOSITORY)]),
        "XDG_CACHE_HOME": str(folder / "cache"),
    }
    with log.open("w") as output:
        subprocess.run(
            [sys.executable, "-m", "tests.release.write_with_release"],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=output,
        )
