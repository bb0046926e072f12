"""Reading the run folder, file or Hugging Face repository that `weights=` names."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from halfstep.engine.checkpoint.foreign_files import (
    count_unread,
    find_state_dict,
    read_past_objects,
)
from halfstep.engine.checkpoint.format import (
    Checkpoint,
    DamagedFileError,
    check_format,
    is_checkpoint,
    read_checkpoint,
)
from halfstep.engine.checkpoint.run_folder import RunFolder
from halfstep.errors import InputError, first_line
from halfstep.files import user_path

log = logging.getLogger(__name__)

METADATA_KEY = "halfstep"  # Under it, a safetensors export holds its run's config and data as JSON.
_HUB_PREFIX = "hf:"
_HUB_FILES = ("model.safetensors", "pytorch_model.bin")


class Weights(NamedTuple):
    origin: str
    tensors: dict[str, Tensor]
    classes: list[str] | None = None  # the classes that its heads predict, if the file says
    settings: Mapping[str, Any] = MappingProxyType({})  # the `model` keys that it was trained with
    checkpoint: Checkpoint | None = None  # set only if halfstep wrote the file
    is_named: bool = True  # False if `classes` holds only numbers, not real names
    aliases: Mapping[str, str] = MappingProxyType({})  # other names to try for its tensors
    is_first_layers: bool = False  # True if it is meant to end part way, as darknet's files may
    warnings: Sequence[str] = ()  # about whatever else the file holds


def find_weights(source: str) -> Path:
    """Return the file or folder that `source` names, downloading it if need be."""
    if source.startswith(_HUB_PREFIX):
        return _download(source)
    path = user_path(source)
    if not path.exists():
        raise InputError(
            f"weights={source}: does not exist. Name a run folder, a checkpoint, a safetensors or "
            "state-dict file, or hf:OWNER/NAME."
        )
    return path


def read_weights(source: str, path: Path | None = None) -> Weights:
    """`path` is what `find_weights` gave for `source`, if the caller has it already."""
    path = path or find_weights(source)
    if path.is_dir():
        return _read_run(RunFolder(path.parent if path.name == "checkpoints" else path))
    weights = _read_file(path)
    return weights._replace(origin=source) if source.startswith(_HUB_PREFIX) else weights


def _read_run(run: RunFolder) -> Weights:
    best = run.checkpoints.best
    if best.exists():
        try:
            return _from_checkpoint(best, read_checkpoint(best))
        except DamagedFileError as error:
            log.warning(f"{error} Using the run's newest checkpoint instead.")
    if newest := run.checkpoints.read_newest():
        return _from_checkpoint(*newest)
    raise InputError(f"weights={run.path}: holds no checkpoint. Name a run's folder, or a file.")


def _from_checkpoint(path: Path, checkpoint: Checkpoint) -> Weights:
    kind = "ema" if "ema" in checkpoint else "model"
    note = ", EMA" if kind == "ema" else ""
    origin = f"{path} (step {checkpoint['step']:,}{note})"
    return _with_metadata(origin, checkpoint[kind], checkpoint)


def _with_metadata(origin: str, tensors: dict[str, Tensor], checkpoint: Checkpoint) -> Weights:
    try:
        classes, settings = list(checkpoint["data"]["classes"]), dict(checkpoint["config"]["model"])
        return Weights(origin, tensors, classes, settings, checkpoint)
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{origin}: does not say which model and classes it holds. Use the original file."
        ) from None


def _read_safetensors(path: Path) -> Weights:
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        ours = (file.metadata() or {}).get(METADATA_KEY)
    if not ours:
        return Weights(str(path), tensors)
    return _with_metadata(str(path), tensors, json.loads(ours))


def _read_file(path: Path) -> Weights:
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start[8:9] == b"{":  # In safetensors, a JSON header follows an 8-byte length.
            return _read_safetensors(path)
    except (OSError, SafetensorError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({first_line(error)}). Get it again.") from None
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path}: is a Git LFS pointer, not the weights. Run: git lfs pull")
    content, objects = read_past_objects(path)
    if is_checkpoint(content):
        return _from_checkpoint(path, check_format(content, path))
    if not (tensors := find_state_dict(content)):
        raise InputError(
            f"{path}: holds no state dict. Save one: torch.save(model.state_dict(), FILE)"
        )
    unread = [f"{n:,} tensors under '{key}'" for key, n in count_unread(content, tensors).items()]
    if objects:
        unread.append(f"its Python objects ({', '.join(objects)})")
    warnings = [f"weights: not read from {path}: {'; '.join(unread)}."] if unread else []
    return Weights(str(path), tensors, warnings=warnings)


def _download(source: str) -> Path:
    # Imported here, since it is slow to import and few runs need it.
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    reasons = []
    for name in _HUB_FILES:
        try:
            return Path(hf_hub_download(source.removeprefix(_HUB_PREFIX), name))
        except Exception as error:  # The types differ between the hub's HTTP libraries.
            reasons.append(first_line(error))
            if not isinstance(error, EntryNotFoundError):
                break
    raise InputError(
        f"weights={source}: cannot download {' or '.join(_HUB_FILES)} ({reasons[0]}). Check the "
        "name, as hf:OWNER/NAME, and the network; or download the file and give its path."
    )
