"""Attention for PyTorch tensors. Needs PyTorch alone, and raises where the nodes would fall back."""
