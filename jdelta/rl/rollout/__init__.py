"""Rollouts: episodes, their tools, and the backends that sample their turns."""
