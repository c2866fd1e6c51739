"""The `pallas` and `xla` backends, which differ only in their three kernels."""
