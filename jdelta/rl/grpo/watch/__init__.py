"""Seeing a run: its view, its figure, trackers and callbacks."""
