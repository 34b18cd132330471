"""Handles sharding within a stage: the specs of values, and the code for one stage's devices."""
