"""The graph as plain data, and the analyses on it. Knows none of the other subpackages."""
