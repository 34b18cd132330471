"""Splits the arrays whose parts belong to different stages, so that each IPU holds only its own."""
