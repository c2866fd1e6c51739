"""`jdelta drafter train` and `jdelta drafter export`."""

import enum
import itertools
import pathlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jdelta.cli.options import Model, Revision
from jdelta.cli.recipe import DEFAULT_MODEL
from jdelta.errors import UsageError

if TYPE_CHECKING:
    from jdelta.drafter.training import ReplayBuffer
    from jdelta.engine.policy import Policy
    from jdelta.engine.request import Request

_SAMPLING_SHARE = 0.66  # The share of the time that is spent sampling, unless the buffer fills.
_BUFFER_SHARE = 0.25  # The share of the host's memory for the replay buffer.

app = typer.Typer(help="Train and export EAGLE drafters.", no_args_is_help=True)

NewFolder = Annotated[pathlib.Path, typer.Argument(metavar="FOLDER", help="A new folder.")]


class Design(enum.StrEnum):
    eagle = "eagle"
    eagle3 = "eagle3"


class Engine(enum.StrEnum):
    sglang = "sglang"
    vllm = "vllm"


@app.command()
def train(
    folder: NewFolder,
    model: Model = DEFAULT_MODEL,
    stream: Annotated[
        str | None, typer.Option(help="Take the policy from this stream's newest version.")
    ] = None,
    prompts: Annotated[
        pathlib.Path | None,
        typer.Option(
            help="A JSONL, JSON or CSV file with a 'prompt' column. By default, word problems."
        ),
    ] = None,
    chat: Annotated[bool, typer.Option(help="Send each text prompt as a user's message.")] = False,
    minutes: Annotated[float, typer.Option(min=0, help="For sampling and training.")] = 10.0,
    max_new_tokens: int = 200,
    temperature: float = 0.9,
    vocab: Annotated[
        int | None,
        typer.Option(
            min=1, help="Tokens that it can draft. By default those seen, up to a twelfth."
        ),
    ] = None,
    seed: int = 0,
    revision: Revision = None,
    design: Annotated[
        Design, typer.Option(help="EAGLE-3 needs far more data and updates to catch up.")
    ] = Design.eagle,
) -> None:
    """Train a drafter on the policy's own samples."""
    import jax
    from rich.console import Console

    from jdelta.cli import datasets
    from jdelta.drafter import files
    from jdelta.drafter.eagle import EagleConfig
    from jdelta.drafter.training import train_new
    from jdelta.engine.policy import Policy
    from jdelta.models.huggingface import HFCheckpoint
    from jdelta.rl import tasks

    if max_new_tokens < 2:
        raise UsageError(f"max_new_tokens must be at least 2, not {max_new_tokens}")
    files.check_free(folder)
    rows = datasets.read_dataset(prompts, chat) if prompts else None
    texts = [row["prompt"] for row in rows] if rows else tasks.word_problems(seed)
    policy = Policy(HFCheckpoint(model, revision, lazy=bool(stream)), stream=stream)
    if stream:
        policy.sync(timeout=0)
    config = policy.config
    shape = EagleConfig.eagle1(config)
    if design == Design.eagle3:
        shape = EagleConfig.eagle3(config, config.vocab_size)
    started, seconds = time.monotonic(), 60 * minutes

    with Console(stderr=True).status("sampling") as status:

        def show(progress: str) -> None:
            status.update(f"{time.monotonic() - started:.0f} s, {progress}")

        def is_enough(tokens: int) -> bool:
            show(f"{tokens:,} tokens")
            return time.monotonic() - started > _SAMPLING_SHARE * seconds

        def report(updates: int, agreement: float) -> None:
            right = f"first choice right for {agreement:.0%} of training tokens"
            show(f"{buffer.size:,} tokens, {updates:,} updates, {right}")

        requests = _requests(policy, texts, max_new_tokens, temperature, seed)
        buffer = _sample(policy, requests, shape.training_taps(config), is_enough)
        with jax.default_device(policy.mesh.devices.flat[0]):
            drafter = train_new(
                shape,
                buffer,
                config,
                policy.params,
                vocab=vocab,
                seed=seed,
                seconds_left=lambda: started + seconds - time.monotonic(),
                report=report,
            )
    files.save(drafter, policy.checkpoint.hf_config, folder)
    print(f"wrote {folder}: {status.status}")


@app.command()
def export(
    drafter: Annotated[str, typer.Argument(metavar="DRAFTER", help="A drafter's folder.")],
    folder: NewFolder,
    engine: Annotated[
        Engine, typer.Option(help="The two differ in names and settings.")
    ] = Engine.sglang,
) -> None:
    """Write a drafter in bf16, as SGLang or vLLM loads it."""
    from jdelta.drafter import files

    files.save(*files.load(drafter), folder, engine.value)
    print(f"wrote {folder}")


def _requests(
    policy: "Policy", prompts: Iterable[Any], max_new_tokens: int, temperature: float, seed: int
) -> Iterator["Request"]:
    """Yields a request that records its hidden states for each prompt, over and over."""
    from jdelta.engine.prompts import PromptEncoder
    from jdelta.engine.request import SamplingParams, make_requests
    from jdelta.models import sampling

    encoder, context = PromptEncoder(policy.checkpoint), policy.config.max_position_embeddings
    metadata = sampling.settings(temperature, None, 1, policy.config.vocab_size)
    params = SamplingParams(metadata, policy.checkpoint.eos_ids)
    for index, prompt in enumerate(itertools.cycle(prompts)):
        encoded = [(index, encoder.encode(prompt, f"prompt {index}"))]
        (request,) = make_requests(
            encoded, params, n=1, seed=seed, max_new_tokens=max_new_tokens, context=context
        )
        request.recorded = request.remaining
        yield request


def _sample(
    policy: "Policy",
    requests: Iterator["Request"],
    taps: tuple[int, ...],
    is_enough: Callable[[int], bool],
) -> "ReplayBuffer":
    """Fills a replay buffer. The batch stays full to the end, so there is no tail to wait for."""
    from jdelta.drafter.training import ReplayBuffer
    from jdelta.engine.engine import Engine
    from jdelta.engine.kv_cache import host_bytes
    from jdelta.engine.platform import platform_of
    from jdelta.engine.request import Recording
    from jdelta.engine.speculation import Speculator

    token_bytes = policy.dtype.itemsize * len(taps) * policy.config.hidden_size
    buffer = ReplayBuffer(int(_BUFFER_SHARE * host_bytes()) // token_bytes)
    batch = platform_of(policy.mesh).usual_batch
    engine = Engine(policy, Speculator(policy), batch)
    engine.recording = Recording(taps, rows=batch)
    unfinished: list[Request] = []
    while True:
        new = list(itertools.islice(requests, 2 * batch - len(unfinished)))
        engine.add(new)
        unfinished += new
        finished = engine.step()
        for request in finished:
            unfinished.remove(request)
            buffer.add(request.rollout())
        is_over = is_enough(buffer.size) or buffer.size > 0.9 * buffer.capacity
        if is_over and (finished or buffer.size or not unfinished):
            break
    for request in unfinished:
        if request.completion:
            buffer.add(request.rollout())
    if not buffer.size:
        raise UsageError("the prompts gave no completions to learn from")
    return buffer
