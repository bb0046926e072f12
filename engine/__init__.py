"""The update, the loop and what surrounds them. Knows no model, dataset or Hydra. Internal."""
