"""Conversations: their rows, the template that renders them, and where the assistant speaks in the result."""
