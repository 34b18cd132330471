"""Gives every op a stage: by its mark, or else by where its data is."""
