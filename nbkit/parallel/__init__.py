"""Data-parallel training: a pass that averages gradients, and the workers that run its result."""
