"""Measurements. docs/performance.md has their commands and figures."""
