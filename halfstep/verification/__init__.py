"""Trying the guarantees on a user's own model, data and config. Internal."""
