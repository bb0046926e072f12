"""From typed arguments and YAML groups to a checked config. Imports no torch. Internal."""
