"""The model families, with their box maths and metrics. Internal."""
