"""Checkpoints, run folders and initial weights."""
