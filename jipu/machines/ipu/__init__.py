"""The model of a Graphcore chip. Nothing runs on it."""
