"""The `Report`: plain frozen data, and its views."""
