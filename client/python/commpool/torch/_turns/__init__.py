"""Regions of tensors, and turns on a GPU."""
