"""One batched interface, in `base.py`, and three backends that give the same bytes."""
