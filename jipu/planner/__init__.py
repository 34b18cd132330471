"""The planner: chooses cuts, recomputation and the schedule, by the models of time and memory."""
