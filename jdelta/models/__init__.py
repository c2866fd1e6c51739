"""One decoder for Llama, Qwen2 and Qwen3: its config, weights, loading, and sampling noise."""
