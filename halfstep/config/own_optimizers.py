"""Putting a user's optimizer or schedule in the place of a built-in one, before keys are checked.

Hydra merges keys into the chosen file, so a typed `_target_` would inherit AdamW's. And SAM's
base is a second option of the same group, whose keys join SAM's in the one section.
"""

from collections.abc import Callable, Mapping
from typing import Any

from halfstep.config.optimizers import BUILT_IN_KEYS, SAM_NAMES, OptimizerBase, name_of
from halfstep.config.targets import TARGET
from halfstep.config.validation import Tree, set_key
from halfstep.errors import InputError

BUILT_IN_BASES = ("sgd", "adamw")


def set_values(tree: Tree, values: Mapping[str, Any], read_option: Callable[[str], Tree]) -> None:
    """Set dotted keys in a tree. `read_option` gives the keys of one option of `optimizer`."""
    values = {key.replace("optimizer.base.", "optimizer.", 1): x for key, x in values.items()}
    for group, inherited in BUILT_IN_KEYS.items():
        section, target = tree.get(group) or {}, values.get(f"{group}.{TARGET}")
        if target and TARGET not in section and section.get("name") not in SAM_NAMES:
            kept = {key: x for key, x in section.items() if key not in inherited}
            tree[group] = kept | {"name": name_of(target)}
    if (tree.get("optimizer") or {}).get("name") in SAM_NAMES:
        _join_base(tree["optimizer"], values.pop("optimizer.base", None), read_option)
    for key, value in values.items():
        set_key(tree, key, value)


def names_saved_code(saved: Tree, chosen: Mapping[str, Any], group: str) -> bool:
    """Whether a resume's option only names the run's own optimizer or schedule again.

    Its file may have another name than the part. The run then keeps its keys, typed ones included.
    """
    keys = chosen.get(group) if group in BUILT_IN_KEYS else None
    if not keys or TARGET not in keys or saved[group].get(TARGET, "") is not None:
        return False
    return bool(keys.get("name", name_of(keys[TARGET])) == saved[group]["name"])


def _join_base(sam: Tree, typed_base: Any, read_option: Callable[[str], Tree]) -> None:
    """The base's keys replace those that SAM's section leaves at their defaults."""
    base = typed_base or sam.get("base")
    if base in BUILT_IN_BASES and TARGET not in sam:
        sam["base"] = base
        return
    if base is None or (isinstance(base, str) and TARGET in sam and not typed_base):
        return
    keys = dict(base) if isinstance(base, dict) else read_option(str(base))
    if TARGET not in keys or "rho" in keys or keys.get("name") in SAM_NAMES:
        raise InputError(
            f"optimizer.base={base}: cannot be the base here. It is sgd or adamw, if there is no "
            f"optimizer.{TARGET}, or an option with a {TARGET} and without SAM's key rho."
        )
    sam["base"] = keys.pop("name", name_of(keys[TARGET]))
    fields = OptimizerBase.model_fields
    for key, value in keys.items():
        default = fields[key].get_default(call_default_factory=True) if key in fields else None
        if sam.get(key, default) == default:
            sam[key] = value
