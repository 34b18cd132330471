"""Programs that use jipu. Run them from the repository's root: `python -m examples.train_gpt`."""
