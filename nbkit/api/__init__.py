"""What users call: `Graph`, the functions that give one, `why` and workspaces. It joins the other subpackages."""
