"""Drafters: they guess tokens for the sampler to check, and never change what it samples."""
