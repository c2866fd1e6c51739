"""Playing episodes: turns, tools and environments, in the trainer's process."""
