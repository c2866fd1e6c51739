"""Other people's files: safetensors, Hugging Face folders, Orbax checkpoints and TRL's patches."""
