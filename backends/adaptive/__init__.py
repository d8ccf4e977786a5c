"""Adaptive sparse attention: single keys, drawn for groups of similar queries."""
