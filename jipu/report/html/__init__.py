"""Renders a report as HTML: static markup and inline SVG, with no script and nothing to fetch."""
