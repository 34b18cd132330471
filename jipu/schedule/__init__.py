"""Schedules as data: what each IPU does, in order. They need no devices to be checked or timed."""
