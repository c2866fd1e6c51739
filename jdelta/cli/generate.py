"""`jdelta generate`."""

import dataclasses
import json
import sys
from typing import Annotated

import typer

from jdelta.cli.options import CacheGb, Json, Model, Revision
from jdelta.cli.recipe import DEFAULT_MODEL
from jdelta.notices import printable_lines


def generate(
    prompts: Annotated[list[str], typer.Argument(metavar="PROMPT...")],
    model: Model = DEFAULT_MODEL,
    stream: Annotated[
        str | None, typer.Option(help="Take the weights from this stream's newest version.")
    ] = None,
    drafter: Annotated[
        str,
        typer.Option(
            help="'ngram', 'mtp', an EAGLE folder or 'none'. 'auto' speculates from 1,024 tokens."
        ),
    ] = "auto",
    chat: Annotated[bool, typer.Option(help="Send each prompt as a user's message.")] = True,
    n: Annotated[int, typer.Option("-n", help="Completions for each prompt.")] = 1,
    max_new_tokens: int = 256,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    dtype: str = "bfloat16",
    as_json: Json = False,
    revision: Revision = None,
    stop: Annotated[
        list[str] | None,
        typer.Option(help="Text that ends a completion, such as $'\\n'. It may be repeated."),
    ] = None,
    cache_gb: CacheGb = None,
    min_p: Annotated[
        float | None, typer.Option(help="Leave out tokens below this share of the top probability.")
    ] = None,
    repetition_penalty: Annotated[
        float, typer.Option(help="Above 1, tokens that have appeared become less likely.")
    ] = 1.0,
) -> None:
    """Sample completions from a model or a stream."""
    from jdelta.rl import Sampler

    sampler = Sampler.from_pretrained(
        model, dtype=dtype, drafter=drafter, stream=stream, revision=revision, cache_gb=cache_gb
    )
    if stream:
        sampler.sync(timeout=0)
    completions = sampler.generate(
        [[{"role": "user", "content": text}] if chat else text for text in prompts],
        n=n,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
    )
    if as_json:
        rows = [dataclasses.asdict(completion) for completion in completions]
        print(json.dumps([{k: v for k, v in row.items() if k != "hidden_states"} for row in rows]))
        return
    text = "\n---\n".join(str(completion.text) for completion in completions)
    print(printable_lines(text) if sys.stdout.isatty() else text)
    if drafter not in ("auto", "none"):
        tokens = sum(len(completion.token_ids) for completion in completions)
        steps = sum(completion.steps for completion in completions)
        print(f"{tokens} tokens in {steps} steps", file=sys.stderr)
