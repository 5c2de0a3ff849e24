"""Read binary token shards that any tool wrote."""
