"""The mistakes that raise nothing. `checks` lists the checks and runs them; each has a file here."""
