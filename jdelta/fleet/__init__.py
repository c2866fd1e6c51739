"""Keeping vLLM servers on the versions of a stream, over HTTP. It needs neither vLLM nor JAX."""
