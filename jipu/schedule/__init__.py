"""Describes schedules as lists of actions, which can be checked and timed without devices."""
