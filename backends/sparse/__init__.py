"""What the sparse methods share."""
