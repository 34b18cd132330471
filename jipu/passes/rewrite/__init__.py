"""Holds the rewrites that `Options.patterns` selects, which change the program to save memory."""
