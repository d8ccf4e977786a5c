"""Triton and Gluon kernels. They know block lists, and nothing about windows."""
