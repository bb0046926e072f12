"""Progress output, metric logs and profiling."""
