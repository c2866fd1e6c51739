"""Sync and sampling on a real GPU. See `__main__.py`."""
