"""`metrics.jsonl` and TensorBoard's event files, holding each step once whatever crashed."""

import io
import json
import logging
import math
import os
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

from google.protobuf.message import DecodeError
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import metadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.summary.writer.record_writer import RecordWriter

from halfstep.errors import first_line

log = logging.getLogger(__name__)

_ROWS = "metrics.jsonl"
_EVENT_FILES = "events.out.tfevents.*"
_RECORD_HEADER = struct.Struct("<QI")  # the payload's length, and that length's checksum
_RECORD_FOOTER_BYTES = 4


class MetricsLog:
    """Unbuffered, so that the logs are never behind a checkpoint."""

    def __init__(self, folder: Path, step: int) -> None:
        """Continue from `step`, dropping what a crashed run logged after it."""
        rows, events = folder / _ROWS, folder / "tensorboard"
        events.mkdir(exist_ok=True)
        for file in events.glob(_EVENT_FILES):
            _truncate_events(file, step)
        rows.touch()
        self._rows = rows.open("r+b", buffering=0)
        self._row, self._row_start, self._row_end = _last_row(self._rows.read(), step or -1)
        self._rows.truncate(self._row_end)
        self._event_file = (events / f"events.out.tfevents.{time.time_ns()}").open(
            "wb", buffering=0
        )
        self._has_warned = False
        self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._rows.close()
        self._event_file.close()

    def write(self, step: int, values: dict[str, float]) -> None:
        """Values for the step last written join its row."""
        if self._row.get("step") != step:
            self._row, self._row_start = {"step": step}, self._row_end
        fresh = {name: value for name, value in values.items() if name not in self._row}
        self._row |= {
            name: value if math.isfinite(value) else None for name, value in values.items()
        }
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in fresh.items()]
        try:
            self._row_end = _write_at(
                self._rows, self._row_start, f"{json.dumps(self._row)}\n".encode()
            )
            self._append(Event(wall_time=time.time(), step=step, summary=Summary(value=scalars)))
        except OSError as error:
            self._row_end = self._rows.tell()
            if not self._has_warned:
                log.warning(f"Metrics cannot be logged ({first_line(error)}). Training goes on.")
            self._has_warned = True

    def write_image(self, step: int, tag: str, file: Path) -> None:
        with Image.open(file) as opened:
            image = Summary.Image(
                width=opened.width, height=opened.height, encoded_image_string=file.read_bytes()
            )
        self._append(
            Event(
                wall_time=time.time(),
                step=step,
                summary=Summary(value=[Summary.Value(tag=tag, image=image)]),
            )
        )

    def _append(self, event: Any) -> None:
        _write_at(self._event_file, self._event_file.tell(), _record(event))


def read_rows(run: Path) -> list[dict[str, Any]]:
    """Those that are whole."""
    rows, file = [], run / _ROWS
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def write_hyperparameters(
    folder: Path, settings: Mapping[str, str], scores: Mapping[str, float]
) -> None:
    """One row of TensorBoard's HParams."""
    content = HParamsPluginData()
    for key, text in settings.items():
        content.session_start_info.hparams[key].string_value = text.encode(
            errors="backslashreplace"
        ).decode()
    values = [
        Summary.Value(
            tag=metadata.SESSION_START_INFO_TAG, metadata=metadata.create_summary_metadata(content)
        )
    ]
    values += [Summary.Value(tag=name, simple_value=score) for name, score in scores.items()]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "events.out.tfevents.hparams").write_bytes(
        _record(Event(wall_time=time.time(), summary=Summary(value=values)))
    )


def _record(event: Any) -> bytes:
    record = io.BytesIO()
    RecordWriter(record).write(event.SerializeToString())
    return record.getvalue()


def _write_at(file: BinaryIO, start: int, content: bytes) -> int:
    """Make `content` the file's end, whole or not at all, and return the new length."""
    file.seek(start)
    try:
        while content:
            content = content[file.write(content) :]
    except OSError:
        file.seek(start)
        raise
    finally:
        file.truncate()
    return file.tell()


def _last_row(content: bytes, step: int) -> tuple[dict[str, Any], int, int]:
    """The last whole row up to `step`, with where it starts and ends. Searches from the end."""
    end = content.rfind(b"\n") + 1
    while end:
        start = content.rfind(b"\n", 0, end - 1) + 1
        with suppress(ValueError, KeyError, TypeError):
            row = json.loads(content[start:end])
            if row["step"] <= step:
                return row, start, end
        end = start
    return {}, 0, 0


def _truncate_events(file: Path, step: int) -> None:
    content = file.read_bytes()
    for start, end in reversed(list(_records(content))):
        with suppress(DecodeError):
            if 0 < Event.FromString(content[start:end]).step <= step:
                os.truncate(file, end + _RECORD_FOOTER_BYTES)
                return
    file.unlink()


def _records(content: bytes) -> Iterator[tuple[int, int]]:
    """Where each whole record's payload starts and ends."""
    position = 0
    while (start := position + _RECORD_HEADER.size) <= len(content):
        end = start + _RECORD_HEADER.unpack_from(content, position)[0]
        position = end + _RECORD_FOOTER_BYTES
        if position <= len(content):
            yield start, end
