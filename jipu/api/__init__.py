"""Implements the entry points that tie together the passes, the report and the executor."""
