"""Where weights are: trees, shards and hosts; tracing `convert`; where each change lands."""
