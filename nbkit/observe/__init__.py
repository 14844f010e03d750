"""What a run saw: `Trace`, and the observers that fill one."""
