"""Streams: versions that travel from a publisher to subscribers through a store."""
