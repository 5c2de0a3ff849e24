"""Scripts that do one of shardsmith's jobs with other tools. Each runs as a process of its own."""
