"""After a tokenizer change: what differs, which stored documents that touches, and their new ids."""
