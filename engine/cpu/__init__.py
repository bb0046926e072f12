"""Half precision and convolution fixes for CPUs."""
