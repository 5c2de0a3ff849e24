"""Fetch and parse each kind of tokenizer file."""
