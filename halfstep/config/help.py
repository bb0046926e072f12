"""The text of `--help`, made from the schema so that it cannot go stale."""

from halfstep.config.groups import list_groups
from halfstep.config.schema import TrainConfig
from halfstep.config.section import Section, keys_of


def describe_command(name: str, schema: type[Section]) -> str:
    lines = [f"Usage: halfstep {name} [key=value ...]", ""]
    groups = list_groups() if schema is TrainConfig else {}
    if groups:
        lines += ["Groups, chosen as group=option:"]
        lines += [f"  {group:<14}{', '.join(options)}" for group, options in groups.items()]
        lines += [""]
    keys = {
        key: field
        for key, field in keys_of(schema).items()
        if key.removesuffix(".name") not in groups
    }
    width = max(map(len, keys)) + 2
    lines += ["Keys:", *(f"  {key:<{width}}{field.description}" for key, field in keys.items())]
    return "\n".join(lines)
