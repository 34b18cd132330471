"""Chooses cuts, recomputation and the schedule, using the models of time and memory."""
