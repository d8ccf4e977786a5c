"""The node and report rows of adaptive sparse attention."""
