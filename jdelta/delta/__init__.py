"""Deltas of pytrees: diff, apply and digest, and the affine plans that carry them."""
