"""Recording: one torch function mode that turns each call into a node. Start at `recorder.py`."""
