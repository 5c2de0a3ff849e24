"""Tokenizers: where they come from, their special tokens, and encoding with either library."""
