"""Mosaic GPU kernels, and in `reference.py` the same functions in plain XLA.

The kernels read and write unsigned words only. They use only what both the CUDA lowering and the
interpreter support, so that every line can be checked without a GPU.
"""
