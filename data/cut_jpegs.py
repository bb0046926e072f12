"""Reading a JPEG that lacks only its last bytes, as viewers do.

Pillow's own switch for this is global, and would also accept half a file.
"""

import io

import numpy as np
from PIL import Image

END_MARK = b"\xff\xd9"
_SCAN_MARK = b"\xff\xda"
_RESTART_INTERVAL_MARK = b"\xff\xdd\x00\x04"
_MAX_LOST = 0.02  # of the image
# A few bytes can be much of a small or plain image.
_FEW_BYTES, _MAX_LOST_TO_FEW_BYTES = 256, 0.5


def complete_jpeg(content: bytes) -> Image.Image | None:
    """Decode a JPEG whose end mark is missing. Return None if more than a sliver is lost."""
    image = Image.open(io.BytesIO(content + END_MARK))
    scan = content.rpartition(_SCAN_MARK)[2]
    if image.info.get("progressive"):
        # A scan's header ends with its last coefficient and its bit positions. The last scan only
        # adds the lowest bit of the finest detail.
        header = scan[: int.from_bytes(scan[:2])]
        return image if header[-2:] in (b"\x3f\x10", b"\x3f\x00") else None
    # The lost pixels are those that depend on what is put in place of the missing bytes.
    filled = Image.open(io.BytesIO(content + bytes(image.width * image.height) + END_MARK))
    pixels = np.asarray(image.convert("L"))
    is_lost = pixels != np.asarray(filled.convert("L"))
    if _RESTART_INTERVAL_MARK in content:  # Past the next restart, both come out mid-grey.
        is_lost[np.logical_and.accumulate((pixels[::-1] == 128).all(axis=1))[::-1]] = True
    lost = is_lost.mean()
    lacks_few_bytes = len(scan) * lost <= _FEW_BYTES * (1 - lost)
    return image if lost <= (_MAX_LOST_TO_FEW_BYTES if lacks_few_bytes else _MAX_LOST) else None
