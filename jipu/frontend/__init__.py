"""From the user's function to ops: the marks and loops that they write, and reading them back."""
