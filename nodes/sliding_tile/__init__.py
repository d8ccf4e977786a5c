"""The nodes and report rows of sliding tiles."""
