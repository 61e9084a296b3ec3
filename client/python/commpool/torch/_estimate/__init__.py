"""What commpool would do for a model, by a rehearsal without data."""
