"""The options of each command, and how flags, keywords and a YAML file become a checked config."""
