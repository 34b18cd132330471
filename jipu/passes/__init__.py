"""Holds the passes that rewrite a `Region` between tracing and planning."""
