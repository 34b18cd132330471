"""Takes a `Plan`, and computes the memory, times and advice in its `Report`."""
