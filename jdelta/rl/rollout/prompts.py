"""Prompts as token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jdelta.errors import UsageError
from jdelta.models.checkpoint import Checkpoint

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | np.ndarray


def as_list(prompts: Any) -> list[Prompt]:
    """A list of prompts, from that or from a single one."""
    if isinstance(prompts, str):
        return [prompts]
    found = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [found] if found and isinstance(found[0], Mapping | int | np.integer) else found


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def encode(checkpoint: Checkpoint, prompt: Any, what: str) -> list[int]:
    """A string is continued as it is. Messages go through the chat template, which has any BOS."""
    config = checkpoint.config
    if isinstance(prompt, str):
        prompt = checkpoint.tokenizer(prompt, verbose=False)["input_ids"]
    elif is_chat(prompt):
        if not checkpoint.tokenizer.chat_template:
            raise UsageError(f"{checkpoint.name} has no chat template; give {what} as a string")
        if not all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in prompt):
            raise UsageError(f"each message of {what} needs a 'role' and a 'content'")
        text = checkpoint.tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, tokenize=False
        )
        prompt = checkpoint.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    ids = np.asarray(prompt)
    if not ids.size:
        raise UsageError(f"{what} is empty")
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= config.vocab:
        raise UsageError(
            f"{what} is not a string, chat messages, or token ids below {config.vocab}"
        )
    if ids.size >= config.context:
        raise UsageError(
            f"{what} has {ids.size} tokens, which leaves no room in a context of {config.context}"
        )
    return ids.tolist()


def decode(checkpoint: Checkpoint, ids: Sequence[int]) -> str:
    """Empty for a model that has no tokenizer."""
    if not checkpoint.has_tokenizer:
        return ""
    return checkpoint.tokenizer.decode(ids, skip_special_tokens=True)
