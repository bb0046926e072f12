"""The commands: they join a config, a model, its data and the engine. Internal."""
