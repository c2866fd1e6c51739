"""Mosaic GPU kernels. They read and write unsigned words only."""
