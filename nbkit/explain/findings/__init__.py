"""The mistakes that raise nothing. `explain.mistakes` lists the checks, and runs them."""
