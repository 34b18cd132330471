"""Models the time and memory of XLA's programs on CPUs, GPUs and TPUs."""
