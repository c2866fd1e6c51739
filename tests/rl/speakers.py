"""Real models that say what a test wants, so that turns can be scripted through the public API.

A speaker's next token depends only on its last. A turn is a list of pieces of text, each of which
is one token, and where several pieces may follow another, all are equally likely.
"""

import itertools
import json
import re

import numpy as np
import safetensors.numpy
import tokenizers
import transformers

VOCAB, WIDTH = 512, 128
FIRST_ADDED = 256 + 32  # After the bytes, and room for the pieces.
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "head_dim": 8,
    "max_position_embeddings": 8192,
}
_BYTES = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def markers_in(template):
    return sorted(set(re.findall(r"<[^\s<>'\"=]+>|\[/?[A-Z_]+\]", template)))


def _spelling(text):
    return _BYTES.pre_tokenize_str(text)[0][0]


def make_tokenizer(template, markers, eos, pieces=()):
    """Of bytes and special `markers`. It has the other `pieces` too, and never encodes to them."""
    words = [*sorted(_BYTES.alphabet()), *(_spelling(x) for x in pieces if x not in markers)]
    words = list(dict.fromkeys(words))
    words += [f"unused{number}" for number in range(len(words), FIRST_ADDED)]
    model = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(words)}, []))
    model.pre_tokenizer = _BYTES
    model.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, chat_template=template, bos_token="<bos>", eos_token=eos
    )
    tags = [marker for marker in markers if re.fullmatch("</?(think|tool_call)>", marker)]
    tokenizer.add_tokens(tags)  # As in Qwen's tokenizers, these are not special.
    tokenizer.add_tokens([x for x in markers if x not in tags], special_tokens=True)
    return tokenizer


def ids_of(tokenizer, pieces):
    vocab = tokenizer.get_vocab()
    return [vocab[x] if x in tokenizer.get_added_vocab() else vocab[_spelling(x)] for x in pieces]


def save(folder, tokenizer, turns):
    """Writes a model that begins any of the `turns` of ids after a token that is in none."""
    embeddings, head = np.zeros((2, VOCAB, WIDTH), np.float32)
    states = {token: state for state, token in enumerate({t for x in turns for t in x[:-1]}, 1)}
    embeddings[np.arange(VOCAB), [states.get(token, 0) for token in range(VOCAB)]] = 1
    for turn in turns:
        for last, token in itertools.pairwise([None, *turn]):
            head[token, states.get(last, 0)] = 4
    layer = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        **{f"self_attn.{x}_proj": (8, WIDTH) for x in "qkv"},
        **{f"mlp.{x}_proj": (8, WIDTH) for x in ("gate", "up")},
        **dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], (WIDTH, 8)),
    }
    tensors = {f"model.layers.0.{x}.weight": np.zeros(layer[x], np.float32) for x in layer}
    tensors |= {"model.embed_tokens.weight": embeddings, "lm_head.weight": head}
    tensors["model.norm.weight"] = np.ones(WIDTH, np.float32)
    tokenizer.save_pretrained(folder)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def speaker(folder, template, turns, eos, markers=None):
    """Writes a model whose `turns` are lists of pieces. It returns the folder."""
    markers = re.findall(r"<\|\w+\|>", str(template)) if markers is None else markers
    pieces = [piece for turn in turns for piece in turn]
    tokenizer = make_tokenizer(template, sorted({*markers, eos}), eos, pieces)
    return save(folder, tokenizer, [ids_of(tokenizer, turn) for turn in turns])
