"""Planning units of work, and running them in threads or on Ray Data actors."""
