"""Sliding-tile attention: windows, geometry, the plan and its executors."""
