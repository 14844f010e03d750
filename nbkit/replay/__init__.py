"""Running a program, as generated straight-line Python."""
