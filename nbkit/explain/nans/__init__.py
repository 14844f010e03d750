"""Reports on NaNs and infinities: where one was born, and why."""
