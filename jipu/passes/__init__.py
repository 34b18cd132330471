"""The passes between tracing and planning. Each takes a `Region` and returns another."""
