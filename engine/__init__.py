"""The training engine. It knows no particular model, dataset format or Hydra. Internal."""
