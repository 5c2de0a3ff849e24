"""The Ray executor, and the private Ray instance."""
