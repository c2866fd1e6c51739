"""The host backend: threaded Numba loops. Only `backend.py` needs JAX."""
