"""On a resume, treating what the user has edited in their YAML files as if it were typed."""

import logging
from dataclasses import replace

from halfstep.config.groups import built_in_groups
from halfstep.config.recipe import (
    Recipe,
    describe_new_defaults,
    differs_from_saved,
    is_neutral,
    overlap,
)
from halfstep.config.request import TrainRequest
from halfstep.config.targets import TARGET
from halfstep.config.validation import Tree, flatten

log = logging.getLogger(__name__)


def with_edits(request: TrainRequest, earlier: Recipe | None, saved: Tree) -> TrainRequest:
    """Only what has changed since the `earlier` start is applied, so the rest stays as saved."""
    if earlier is None:
        return _without_a_record(request, saved)
    recipe, composed = request.recipe, dict(flatten(request.groups))
    edits = [key for key in recipe.edits(earlier) if not any(overlap(key, x) for x in recipe.typed)]
    keys = [key for key in edits if not key.startswith("/")]
    chosen = {x: recipe.choices.get(x) for x in built_in_groups() if f"/{x}" in edits}
    # Choosing the same option again must not bring in defaults that have changed since.
    choices = {
        group: option
        for group, option in (chosen | request.choices).items()
        if option != earlier.choices.get(group) or _is_overridden(group, earlier)
    }
    if recipe.settings and earlier.choices.items() <= recipe.choices.items():
        _, upgraded = recipe.differences(earlier, lambda key: not is_neutral(key))
        if upgraded:
            log.warning(describe_new_defaults(upgraded, recipe, earlier))
    return replace(
        request,
        choices=choices,
        values={key: composed[key] for key in keys if key in composed} | request.values,
        deleted=[*request.deleted, *(key for key in keys if key not in composed)],
    )


def _without_a_record(request: TrainRequest, saved: Tree) -> TrainRequest:
    """A run of version 0.1, or a loose checkpoint, cannot tell an edit from a key typed then."""
    before, recipe = dict(flatten(saved)), request.recipe
    differing = [
        f"{key}={before[key]} ({file}.yaml has {value})"
        for key, (file, value) in recipe.from_files.items()
        if key in before and key not in request.values and not key.endswith(TARGET)
        if not is_neutral(key) and differs_from_saved(value, before[key])
    ]
    if differing:
        log.warning(f"The run keeps {', '.join(differing)}. To change a key, type it.")
    # Version 0.1 did not save the name of a user's own experiment.
    is_own = f"experiment/{request.choices.get('experiment')}" in recipe.files
    choices = {key: x for key, x in request.choices.items() if key != "experiment" or not is_own}
    return replace(request, choices=choices)


def _is_overridden(group: str, earlier: Recipe) -> bool:
    """Whether a typed key has changed which option the run has, as accumulation.steps=4 does."""
    return group == "accumulation" or f"{group}.name" in earlier.typed
