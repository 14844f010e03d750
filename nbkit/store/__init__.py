"""Saved graphs. `docs/saving.md` specifies the file."""
