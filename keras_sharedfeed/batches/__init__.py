"""What a batch is: its structure, its spec, collation, and its bytes in a slot."""
