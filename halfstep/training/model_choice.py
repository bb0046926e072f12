"""A new run that names no model trains the one that its `weights` hold."""

from halfstep.config.request import TrainRequest, read_config
from halfstep.config.schema import TrainConfig
from halfstep.config.validation import with_values
from halfstep.engine.checkpoint.weight_sources import find_weights
from halfstep.tasks.initial_weights import model_in
from halfstep.tasks.published_weights import DEFAULT_MODEL, is_published_name


def with_model_of_weights(config: TrainConfig, request: TrainRequest) -> TrainConfig:
    """The keys are composed again, since a model brings its own data, optimizer and defaults."""
    is_named = config.model.name != DEFAULT_MODEL or request.choices.keys() & {
        "model",
        "experiment",
    }
    if is_named or config.weights_part or not config.weights or is_published_name(config.weights):
        return config
    name = model_in(config.weights, find_weights(config.weights))
    if not name or name == DEFAULT_MODEL:
        return config
    return with_values(read_config(request.typed | {"model": name}), {"run_dir": config.run_dir})
