"""Render many conversations from one trace of their template. The results equal those of `chat.reference`."""
