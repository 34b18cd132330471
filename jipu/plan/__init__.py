"""Builds the `Plan`, the one description of a step that is run, analysed and saved."""
