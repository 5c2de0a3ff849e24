"""A `ray.data.Dataset` as the input of `tokenize` and `run`, inside the Ray session of the caller."""
