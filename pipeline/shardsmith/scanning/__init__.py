"""What `dedup` and `decontaminate` share: read every document of some outputs, in units that can be resumed."""
