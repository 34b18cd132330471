"""Rewrites that save memory, switched by `Options.patterns`. They change the program that runs."""
