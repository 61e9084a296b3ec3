"""State dicts from one process to others."""
