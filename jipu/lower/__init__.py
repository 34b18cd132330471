"""Lowers a `Plan` to calls on the available devices, for the executor and the report to read."""
