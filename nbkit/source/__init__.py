"""Where code came from, and where a Python number goes."""
