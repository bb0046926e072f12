"""A backbone's stages, as parts to freeze."""

from collections.abc import Mapping


def backbone_parts(stages: Mapping[str, list[str]], path: str) -> dict[str, list[str]]:
    """For a backbone with those `stages`, held at `path` in its model."""
    return {
        f"backbone.{stage}": [f"{path}.{name}" for name in names] for stage, names in stages.items()
    }
