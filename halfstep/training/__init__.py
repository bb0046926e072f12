"""From a checked config to a finished run. Start reading at `run.py`. Internal."""
