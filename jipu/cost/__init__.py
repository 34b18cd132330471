"""Reads a `Plan`, and works out what the `Report` says."""
