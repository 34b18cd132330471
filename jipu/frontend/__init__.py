"""Defines the marks and loops that users write, and traces their function into a region of ops."""
