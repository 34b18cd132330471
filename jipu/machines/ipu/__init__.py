"""Models the memory of a Graphcore chip. Nothing runs on such a chip."""
