"""Keeps a compiled step busy: feeds and `repeat` for streams, and the `Runtime` for requests."""
