"""A model of what a sync costs an H100, for when none is at hand. See `__main__.py`."""
