"""The rule by which both the data loader and the engine split a batch."""


def shard_start(samples: int, index: int, shards: int) -> int:
    """Return a shard's first sample. Splitting into k times more shards keeps these boundaries."""
    return (samples * index + shards - 1) // shards
