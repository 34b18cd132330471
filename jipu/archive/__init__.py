"""A compiled step as one file. docs/file-format.md is the specification."""
