"""Sizes without contents: shape inference, and sizes that are free."""
