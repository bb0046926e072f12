"""Data-parallel training across several processes."""
