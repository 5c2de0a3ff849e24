"""Inputs: which files there are, how each divides into parts, and the rows of a part."""
