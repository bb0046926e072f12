"""The one rule by which the data and the engine both divide a batch."""


def shard_start(samples: int, place: int, parts: int) -> int:
    """Where part number `place` starts. The cuts nest: any multiple of `parts` includes these."""
    return -(-samples * place // parts)
