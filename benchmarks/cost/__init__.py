"""A model of what syncs and rollouts cost an H100, for when none is at hand. See `__main__.py`.

It must be imported before JAX is.
"""

import ctypes
import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # A cached program dumps no machine code.

# Keep freed memory as a GPU's allocator does, or the host is charged for unmapping each old slab.
_M_TRIM_THRESHOLD = -1  # From glibc's malloc.h.
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
for _setting in [(_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)]:
    ctypes.CDLL(None).mallopt(*_setting)
