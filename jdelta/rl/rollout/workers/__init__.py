"""Rollout workers: processes that share nothing with the trainer but a store."""
