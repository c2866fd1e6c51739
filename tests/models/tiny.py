import pathlib

REFERENCE = pathlib.Path(__file__).parent / "reference"
TINY = ["llama3", "llama-biased", "qwen2", "qwen3"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
