"""Which tokens end a model's turn. The sampler, the trainer and the saved model all ask here."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jdelta.errors import UsageError

_KEY = "eos_token_id"
_QUESTION = {"role": "user", "content": "probe question"}
_ANSWER = {"role": "assistant", "content": "probe answer"}


def declared(config: Mapping[str, Any], generation_config: Mapping[str, Any]) -> list[int]:
    """The generation config's EOS ids, or if it has none, those of `config.json`.

    A fine-tuned model's `config.json` often keeps an id that is no longer an EOS.
    """
    given = generation_config.get(_KEY)
    ids = config.get(_KEY) if given is None else given
    found = [] if ids is None else np.ravel(ids).tolist()
    if not all(type(token) is int for token in found):
        raise UsageError(f"the model's {_KEY} must be token ids, not {ids!r:.80}")
    return found


def of_tokenizer(tokenizer: Any, templates: Iterable[str]) -> list[int]:
    """The tokenizer's EOS, and the token with which each chat template ends a turn."""
    found = [tokenizer.eos_token_id, *(_end_of_turn(tokenizer, text) for text in templates)]
    return [token for token in found if token is not None]


def _end_of_turn(tokenizer: Any, template: str) -> int | None:
    """The added token that closes an assistant's last message, if there is one."""

    def render(*chat: Mapping[str, str], opens_turn: bool = False) -> str:
        return tokenizer.apply_chat_template(
            list(chat), chat_template=template, add_generation_prompt=opens_turn, tokenize=False
        )

    try:
        _, answer, ending = render(_QUESTION, _ANSWER).rpartition(_ANSWER["content"])
        always_opens_turn = render(_QUESTION) == render(_QUESTION, opens_turn=True)
    except Exception:  # A template may raise anything. The first chat that meets it says what.
        return None
    ids = tokenizer.encode(ending if answer else "", add_special_tokens=False)
    ids = [token for token in ids if tokenizer.decode([token]).strip()]
    if always_opens_turn:  # What follows the first token is the next turn's header.
        ids = ids[:1]
    elif len(ids) > 1 and ids[-1] == tokenizer.eos_token_id:  # It ends the text, as in Phi-3.
        ids.pop()
    return ids[-1] if ids and ids[-1] in tokenizer.added_tokens_decoder else None
