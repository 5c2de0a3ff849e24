"""Shuffle the documents of finished outputs, hold some out, and pack them into rows."""
