"""Sampling rollouts."""
