"""Dense attention: a file for each backend, their table, and `auto`."""
