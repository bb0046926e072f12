"""Looking over the images to predict on, as the readers look over a dataset."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from halfstep.config.validation import with_values
from halfstep.data.image_files import levels_of, probe
from halfstep.data.pixel_range import NO_LEVELS, choose_range
from halfstep.data.readers.ledger import Ledger
from halfstep.errors import InputError
from halfstep.tasks.base import LoadedModel

log = logging.getLogger(__name__)


def review_images(
    loaded: LoadedModel[Any], images: Mapping[str, Path | Image.Image]
) -> LoadedModel[Any]:
    """Warn of unusual images. A model without a pixel range gets one that suits them all."""
    names, levels = list(images), np.tile(NO_LEVELS, (len(images), 1))
    remarks: dict[str, list[str]] = {}
    for at, (name, image) in enumerate(images.items()):
        if isinstance(image, Image.Image):
            levels[at] = levels_of(image)
            continue
        with suppress(InputError):  # Predicting names it.
            found = probe(image)
            levels[at] = found.levels
            if found.remark:
                remarks.setdefault(found.remark, []).append(name)
    chosen, notes = choose_range(levels, loaded.config.data.pixel_range, names.__getitem__)
    ledger = Ledger(notes=notes)
    for remark, files in remarks.items():
        ledger.count(remark, files)
    for note in ledger.notes:
        log.warning(note)
    if chosen == loaded.config.data.pixel_range:
        return loaded
    return replace(loaded, config=with_values(loaded.config, {"data.pixel_range": chosen}))
