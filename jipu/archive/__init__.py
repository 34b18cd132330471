"""Writes compiled steps to one file, and reads them. docs/file-format.md is the specification."""
