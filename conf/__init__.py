"""The YAML groups. A package, so that Hydra finds them in an installed halfstep."""
