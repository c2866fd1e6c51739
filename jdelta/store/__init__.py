"""A stream's objects in a store, their retention, and the relay. Nothing here needs JAX."""
