"""Reports on what raised: an op, a layer, a backward pass or any other line."""
