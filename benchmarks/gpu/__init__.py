"""The benchmark for a real GPU. See `__main__.py`."""
