"""The request of `halfstep.fit`, whose caller supplies the model and the data."""

import copy
import logging
from functools import cache

from halfstep.config.arguments import bare_key
from halfstep.config.composing import compose_tree
from halfstep.config.loader import as_hydra_app
from halfstep.config.models import FIT_MODEL
from halfstep.config.request import TrainRequest, compose_run, request_from
from halfstep.config.validation import Tree
from halfstep.errors import InputError

_SUPPLIED = ("model", "data", "devices")
_DATA_KEYS = ("accept_changes", "transform")

log = logging.getLogger(__name__)


def read_fit_request(typed: dict[str, str]) -> TrainRequest:
    allowed = tuple(f"data.{key}." for key in _DATA_KEYS)
    for key in map(bare_key, typed):
        section = key.replace("/", ".").partition(".")[0]
        if section in (*_SUPPLIED, "hydra") and not f"{key}.".startswith(allowed):
            raise InputError(
                f"{key}: does not apply to fit, which takes the model and the data as they are."
            )
    with as_hydra_app():
        # The working folder's conf/config.yaml is about a model and data that fit does not use.
        composition = compose_run(typed, reads_own_root=False)
        own = [key for key in composition.own if key.lstrip("/").startswith("hydra")]
        hydra_keys = [key.lstrip("/") for key in own if key != "hydra.run.dir"]

        def drop_unused(tree: Tree) -> None:
            if unused := [*_drop_what_fit_supplies(tree), *hydra_keys]:
                log.warning(
                    f"These keys of the chosen YAML files do not apply to fit: {', '.join(unused)}."
                )

        return request_from(composition, typed, adjust=drop_unused)


@cache
def _default_tree() -> Tree:
    """Composing takes a tenth of a second, which is most of a short `fit` or `verify`."""
    return compose_tree({}, {})


def _drop_what_fit_supplies(tree: Tree) -> list[str]:
    """Returns the sections that had been changed, as an experiment's file may do."""
    usual = copy.deepcopy(_default_tree())
    usual["data"] |= {key: tree["data"][key] for key in _DATA_KEYS if key in tree["data"]}
    changed = [key for key in _SUPPLIED if tree[key] != usual[key]]
    tree.update(model={"name": FIT_MODEL}, data=usual["data"], devices=usual["devices"])
    return changed
