"""Mosaic GPU kernels, and in the `reference` files the same functions in XLA.

Those for syncing read and write unsigned words only. All use only what both the CUDA lowering and
the interpreter support, so that every line can be checked without a GPU.
"""
