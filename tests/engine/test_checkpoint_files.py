import os
import random
import threading

import pytest
import torch

from halfstep.engine.checkpoint.folder import CheckpointFolder
from halfstep.engine.checkpoint.format import (
    FORMAT,
    DamagedFileError,
    read_checkpoint,
    read_torch_file,
)
from halfstep.engine.checkpoint.saver import CheckpointSaver, SavePolicy
from halfstep.engine.progress import Progress
from halfstep.errors import InputError
from tests.support import assert_identical

EMPTY_PARTS = {name: {} for name in ("config", "data", "progress", "optimizer", "releases")}


def small_checkpoint(step=1):
    return {"format": FORMAT, "step": step, "model": {"w": torch.arange(1.0, 41)}, **EMPTY_PARTS}


def test_no_damaged_byte_or_truncation_changes_what_is_loaded(tmp_path):
    file, checkpoint = tmp_path / "last.pt", small_checkpoint()
    CheckpointFolder(tmp_path).write(checkpoint, [file])
    content, draw, refused = file.read_bytes(), random.Random(0), 0
    for place in range(len(content)):
        flipped = bytearray(content)
        flipped[place] ^= 1 << draw.randrange(8)
        for damaged in (flipped, content[:place])[: 1 + (place % 16 == 0)]:
            file.unlink()
            file.write_bytes(damaged)
            try:
                assert_identical(read_checkpoint(file), checkpoint)
            except DamagedFileError:
                refused += 1
    assert refused > len(content) / 3  # The rest is padding and unread header fields.


def test_a_pickle_that_names_code_is_refused_unrun(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(small_checkpoint() | {"config": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(InputError, match="could run code"):
        read_torch_file(tmp_path / "trap.pt")
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused_rather_than_fallen_back_from(tmp_path):
    folder = CheckpointFolder(tmp_path)
    folder.write(small_checkpoint(1), [folder.numbered(1)])
    folder.write(small_checkpoint(2) | {"format": FORMAT + 1}, [folder.last])
    with pytest.raises(InputError, match="Upgrade halfstep"):
        folder.read_newest()


def test_a_file_newer_than_last_wins(tmp_path):
    folder = CheckpointFolder(tmp_path)
    folder.write(small_checkpoint(3), [folder.last, folder.numbered(3)])
    assert folder.read_newest()[0] == folder.last
    folder.write(small_checkpoint(5), [folder.best])
    assert folder.read_newest()[0] == folder.best


def test_files_past_the_present_step_do_not_push_good_ones_out(tmp_path):
    folder = CheckpointFolder(tmp_path)
    for step in (2, 4, 10, 30, 40):
        folder.numbered(step).touch()
    folder.prune(step=10, keep=2)
    assert folder.steps() == [4, 10, 30, 40]


def test_a_background_save_holds_the_state_of_its_own_step(tmp_path, monkeypatch):
    weight, progress, may_write = torch.zeros(3), Progress(), threading.Event()
    write = CheckpointFolder.write
    monkeypatch.setattr(
        CheckpointFolder, "write", lambda *args: may_write.wait(30) and write(*args)
    )
    folder = CheckpointFolder(tmp_path)
    state = small_checkpoint() | {"model": {"w": weight}}
    checkpoints = CheckpointSaver(folder, SavePolicy(step_intervals=(1,)), progress, lambda: state)
    progress.step = 1
    checkpoints.save_if_due()
    assert folder.files() == []
    weight += 1
    may_write.set()
    checkpoints.wait()
    assert_identical(read_checkpoint(folder.last)["model"]["w"], torch.zeros(3))
    assert not folder.last.samefile(folder.numbered(1))
