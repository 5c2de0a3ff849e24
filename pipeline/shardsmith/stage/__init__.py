"""A `ray.data.Dataset` as the input: `tokenize` and `run`, inside the session of the job that calls them."""
