"""Taking one training step from the recording of a loop. `cut.py` is the place to start."""
