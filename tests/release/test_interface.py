"""The release's commands, keys, defaults and Python names still hold. Additions are allowed."""

import inspect
import re
from operator import attrgetter

import pytest

import halfstep
from tests.release.scenarios import RECIPES, command, parameters_of, resolved_config


def help_lines(*arguments):
    """Map the first word of each line of a help text to the line's other words."""
    lines = {}
    for line in command(*arguments, "--help").splitlines():
        if words := re.findall(r"[\w.]+", line):
            lines.setdefault(words[0], set()).update(words[1:])
    return lines


def test_every_command_keeps_its_keys(release):
    assert len(release.keys) == 7
    assert release.keys.keys() <= help_lines().keys()
    for name, keys in release.keys.items():
        assert keys
        assert set(keys) - help_lines(name).keys() == set(), name


@pytest.mark.usefixtures("workspace")
def test_every_group_keeps_its_options(release):
    assert len(release.groups) == 9
    lines = help_lines("train")
    for group, options in release.groups.items():
        assert set(options) <= lines[group], group


def test_every_option_has_its_defaults_compared(release):
    choices = {f"{group}={each}" for group, options in release.groups.items() for each in options}
    assert choices - {key for recipe in RECIPES for key in recipe} == set()


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize("recipe", RECIPES, ids=" ".join)
def test_the_resolved_defaults_are_the_same(release, recipe):
    released, config = release.configs[" ".join(recipe)], resolved_config(recipe)
    if released["data.name"] not in ("detection", "images"):  # A standard set generates nothing.
        released = {key: each for key, each in released.items() if ".generated." not in key}
    assert {key: config.get(key, "(missing)") for key in released} == released


def test_every_name_is_still_exported(release):
    assert set(release.names) <= set(halfstep.__all__)


def test_every_class_keeps_its_members_and_bases(release):
    for name, released in release.classes.items():
        cls = getattr(halfstep, name)
        assert set(released["members"]) - set(dir(cls)) == set(), name
        assert set(released["bases"]) <= {base.__name__ for base in inspect.getmro(cls)}, name
        # A new abstract method would break users' subclasses.
        assert set(getattr(cls, "__abstractmethods__", ())) <= set(released["abstract"]), name


def test_every_call_still_binds_to_the_same_parameters(release):
    """This covers fields too, since they are the parameters of their class."""
    assert {"fit", "Result", "Model.losses", "Predictor.predict"} <= release.signatures.keys()
    for name, released in release.signatures.items():
        today = parameters_of(attrgetter(name)(halfstep))
        positional = [each[:2] for each in released if "POSITIONAL" in each[1]]
        assert [each[:2] for each in today[: len(positional)]] == positional, name
        defaults = {parameter: default for parameter, _, default in today}
        for parameter, _, default in released:
            assert parameter in defaults, name
            assert default in (None, defaults[parameter]), f"{name}: {parameter}"
        required = {each[0] for each in today if each[2] is None and "VAR_" not in each[1]}
        assert required <= {each[0] for each in released if each[2] is None}, name
