"""Speed measurements. Run them from the repository's root: `python -m benchmarks.step_time`."""
