"""The stored format: bytes in, bytes out. `docs/format.md` is its specification."""
