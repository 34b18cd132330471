"""Defines the IR that all passes share: flat lists of JAX equations with stages and sources."""
