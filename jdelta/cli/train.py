"""`jdelta train`."""

from typing import Annotated, Any

import typer

from jdelta.cli.options import DEFAULT_MODEL, Model, parse_mesh

_HEADER = "step  reward  changed      sent  of a full copy  trainer/sampler paused   time  digest"


def train(
    model: Model = DEFAULT_MODEL,
    output_dir: Annotated[str, typer.Option(help="The run's folder.")] = "runs/grpo",
    stream: Annotated[
        str | None, typer.Option(help="Where to publish. By default, in the run's folder.")
    ] = None,
    max_steps: int = 25,
    learning_rate: float = 1e-5,
    per_device_train_batch_size: Annotated[int, typer.Option(help="Completions in a step.")] = 16,
    num_generations: Annotated[int, typer.Option(help="Completions for each prompt.")] = 8,
    max_completion_length: int = 32,
    seed: int = 42,
    mesh: Annotated[str, typer.Option(help="The trainer's mesh: FSDPxTP.")] = "1x1",
    sampler_mesh: Annotated[str, typer.Option(help="The sampler's mesh.")] = "1x1",
) -> None:
    """Train with GRPO on a built-in arithmetic task.

    The sampler is a separate process, whose weights come only through the stream.
    """
    from jdelta.rl import GRPOConfig, GRPOTrainer, tasks

    args = GRPOConfig(
        output_dir=output_dir,
        stream=stream,
        max_steps=max_steps,
        learning_rate=learning_rate,
        per_device_train_batch_size=per_device_train_batch_size,
        num_generations=num_generations,
        max_completion_length=max_completion_length,
        seed=seed,
        mesh=parse_mesh(mesh),
        sampler_mesh=parse_mesh(sampler_mesh),
    )
    trainer = GRPOTrainer(model, tasks.arithmetic_reward, args, tasks.arithmetic(), on_step=_show)
    print(_HEADER, flush=True)
    trainer.train()


def _show(metrics: dict[str, Any]) -> None:
    from rich.filesize import decimal

    sync = {name.removeprefix("sync/"): value for name, value in metrics.items()}
    share = f"{sync['bytes'] / sync['full_bytes']:.2%} of {sync['full_bytes'] / 1e6:,.0f} MB"
    paused = f"{sync['trainer_paused']:.2f} s / {sync['sampler_paused']:.2f} s"
    check = "match" if sync["trainer_digest"] == sync["sampler_digest"] else "DIFFER"
    print(
        f"{metrics['step']:4}  {metrics['reward']:6.3f}  {sync['changed']:7.2%}  "
        f"{decimal(sync['bytes']):>8} {share:>15}  {paused:>22} {metrics['step_time']:4.0f} s  "
        f"{sync['sampler_digest'][:8]} {check}",
        flush=True,
    )
