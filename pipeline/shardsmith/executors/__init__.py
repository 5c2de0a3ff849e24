"""Run a task on units of work, in threads or on Ray. Executors know nothing of tokens."""
