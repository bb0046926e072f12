"""Reading `key=value` arguments. Hydra's own grammar would refuse many ordinary paths."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import yaml

from halfstep.config.section import Section, holds_mapping, holds_text, keys_of
from halfstep.config.targets import TARGET, find_targets
from halfstep.errors import InputError


def parse_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """Key → its text as typed. The last of a repeated key wins."""
    typed = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or key.startswith("-"):
            example = f"{key.lstrip('-').replace('-', '_')}={text or 'VALUE'}"
            raise InputError(
                f"'{argument}' is not key=value. Write settings as {example}, with no spaces "
                "around '=', and quote a value that holds spaces. --help lists the keys."
            )
        typed[key.lstrip("+")] = text
    return typed


def parse_values(
    typed: dict[str, str],
    schema: type[Section],
    groups: Collection[str] = (),
    composed: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The typed keys that are not groups, with their values. Unknown keys are refused.

    `composed` is what the chosen YAML files hold. Below a `_target_`, there or among the typed
    keys, the schema does not know the types, so values are read in Hydra's grammar.
    """
    keys = keys_of(schema)
    # A resumed run's parts are not known yet, so any key passes where there could be one.
    may_be_open = _parts_of(keys) + tuple(f"{key}." for key in keys if holds_mapping(keys[key]))
    in_a_part = _parts_of([*find_targets(composed), *typed])
    values = {}
    for key, text in typed.items():
        if key in groups:
            continue
        if key not in keys and not key.startswith(may_be_open):
            raise InputError(unknown_key(key, [*keys, *groups]))
        if key in keys and not key.startswith(in_a_part):
            values[key] = _parse_value(key, text, is_text=holds_text(keys[key]))
        else:
            values[key] = None if text == "None" else _parse_literal(key, text)
    return values


def _parts_of(keys: Iterable[str]) -> tuple[str, ...]:
    return tuple(key.removesuffix(TARGET) for key in keys if key.endswith(f".{TARGET}"))


def unknown_key(key: str, known: Sequence[str]) -> str:
    wanted = key.lower().replace("-", "_")
    by_ending = [each for each in known if each.rpartition(".")[2] == wanted.rpartition(".")[2]]
    within = [each for each in known if each.startswith(f"{wanted}.")]
    near = within or by_ending or get_close_matches(wanted, known, n=1)
    suggestion = f" Did you mean {' or '.join(near[:3])}?" if near else ""
    return f"'{key}' is not a key.{suggestion} --help lists the keys."


def _parse_value(key: str, text: str, *, is_text: bool) -> Any:
    """Scalars stay text, for the schema to convert, so that a folder called 2024_01 survives."""
    if text == "null" or (text == "None" and not is_text):
        return None
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":  # quoted as Hydra would need
        return text[1:-1]
    if is_text or not text.startswith(("[", "{")):
        return text
    return _parse_literal(key, text)


def _parse_literal(key: str, text: str) -> Any:
    # Imported here, since most command lines hold no list.
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_overrides([f"key={text}"])[0]
        return text if override.is_sweep_override() else override.value()
    except HydraException:
        try:
            return yaml.safe_load(text)
        except yaml.YAMLError:
            raise InputError(
                f"{key}={text}: is not a well-formed list. Check its brackets, and quote the whole "
                "argument so that the shell leaves it alone."
            ) from None
