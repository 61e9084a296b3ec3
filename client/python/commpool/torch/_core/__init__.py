"""The pool, and what it needs to know of process groups."""
