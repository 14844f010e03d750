"""Reports: why a node failed, where a NaN was born, and what looks like a mistake."""
