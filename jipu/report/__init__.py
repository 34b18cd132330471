"""Defines the `Report`, which is plain frozen data, and its views.

Imports point one way. The records are `records`, `memory`, `times`, `choices`, `programs` and
`step`, which holds them all. The views read them: `text`, `data`, `spans`, `differences` and
`html`. On top, `report` and `comparison` offer the views as methods.
"""
