"""Sharding within a stage: the specs of values, and code for one stage's devices."""
