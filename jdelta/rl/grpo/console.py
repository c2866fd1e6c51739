"""Shows a run in 80 columns: what it is doing now, a line for each step, and its completions."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, TextIO

import msgspec
import numpy as np
from rich import progress
from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

from jdelta.engine.prompts import Message, encodable, is_chat, plain_messages
from jdelta.notices import printable
from jdelta.rl.grpo.metrics import Metrics
from jdelta.rl.rollout.episodes import Episode

WIDTH = 80
_COMPILED = ("evaluating", "sampling", "learning")  # Phases that are slow the first time.
_COLUMNS = "{:>5} {:>8} {:>7} {:>4} {:>7} {:>8} {:>9} {:>7} {:>7} {:>7}"
_HEADER = _COLUMNS.format(
    "step", "reward", "length", "cut", "entropy", "tok/pass", "sent", "of full", "time", "weights"
)


class LoggedCompletion(msgspec.Struct, frozen=True):
    """An episode as text, for `log_completions`."""

    prompt: str
    completion: str
    rewards: dict[str, float]
    advantage: float

    def lines(self, with_prompt: bool = True) -> Iterator[str]:
        """Yields its lines, with nothing in them that a terminal would obey."""
        if with_prompt:
            yield from (f"> {printable(line)}" for line in self.prompt.split("\n"))
        rewards = "".join(
            f"{printable(name)} {value:.3g}, " for name, value in self.rewards.items()
        )
        yield f"--- {rewards}advantage {self.advantage:+.2f}"
        yield from (f"  {printable(line)}" for line in self.completion.split("\n"))


def logged_completion(episode: Episode) -> LoggedCompletion:
    has_tools = episode.tool_uses is not None
    return LoggedCompletion(
        prompt=_as_text(episode.columns.get("prompts", episode.row["prompt"])),
        completion=_chat_as_text(episode.messages or ()) if has_tools else episode.text,
        rewards=episode.rewards,
        advantage=float(np.mean(episode.advantage)) if np.size(episode.advantage) else 0.0,
    )


def _as_text(prompt: object) -> str:
    if is_chat(prompt):
        return _chat_as_text(plain_messages(prompt, "a prompt"))
    return str(prompt)


def _chat_as_text(chat: Sequence[Message]) -> str:
    lines = []
    for message in chat:
        role = message["role"]
        calls = [call.get("function", call) for call in message.get("tool_calls", ())]
        if thought := message.get("reasoning_content"):
            lines.append(f"{role} thinks: {thought}")
        if message["content"] or not calls:
            lines.append(f"{role}: {message['content']}")
        lines += [f"{role} calls {call.get('name')}: {call.get('arguments')}" for call in calls]
    return encodable("\n".join(lines))


class ConsoleLogger:
    """Shows a run: a live bar in a terminal, a live figure in a notebook, and lines in a log.

    Args:
        steps: In the whole run.
        lines: Where the lines go, outside a notebook.
        is_hidden: Show nothing but completions.
    """

    def __init__(self, steps: int, lines: TextIO, is_hidden: bool) -> None:
        self._console = Console(stderr=True)
        self._steps = steps
        self._step = 0
        self._is_hidden = is_hidden
        self._lines = sys.stdout if self._console.is_jupyter else lines
        self._needs_header = True
        self._has_logged = False
        self._phases: set[str] = set()  # Those of `_COMPILED` that have begun before.
        self._named: set[str] = set()
        self._displays: dict[str, Any] = {}
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=20),
            progress.TimeElapsedColumn(),
            "{task.description}",
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),
            disable=is_hidden or self._console.is_jupyter or not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=steps)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        elif self._console.is_jupyter:
            self.phase("stopped" if kind else "done")

    def reach(self, step: int) -> None:
        self._step = step
        self._bar.update(self._task, completed=step)

    def phase(self, doing: str) -> None:
        if doing in _COMPILED and doing not in self._phases:
            self._phases.add(doing)
            doing = f"compiling and {doing}"
        if self._console.is_jupyter:
            self._display("phase", {"text/plain": f"{self._step} of {self._steps} steps: {doing}"})
        elif self._console.is_terminal:
            self._bar.update(self._task, description=doing, refresh=True)
        elif not (self._has_logged or self._is_hidden):  # From then on, its lines show progress.
            after = f", after step {self._step}" if self._step else ""
            print(f"jdelta: {doing}{after}", file=sys.stderr, flush=True)

    def name_devices(self, role: str, description: str) -> None:
        """Says what the trainer or a sampler runs on. Samplers that are alike get one line."""
        line = f"jdelta: {role} on {printable(description)}"
        if line not in self._named and not self._is_hidden:
            self._named.add(line)
            self._print([line], file=self._lines if self._console.is_jupyter else sys.stderr)

    def figure(self, png: bytes) -> None:
        if self._console.is_jupyter:
            self._display("figure", {"image/png": png, "text/plain": "run.png"})

    def log(self, metrics: Metrics) -> None:
        self._has_logged = True
        if self._is_hidden or "reward" not in metrics:  # Only further iterations on old rollouts.
            return
        verdicts = {None: "-", metrics["sync/trainer_digest"]: "match"}
        line = _COLUMNS.format(
            metrics["step"],
            _number(metrics["reward"]),
            f"{metrics['completions/mean_length']:,.0f}",
            f"{metrics['completions/clipped_ratio']:.0%}",
            f"{metrics['entropy']:.3f}",
            f"{metrics['rollout/acceptance_length']:.2f}",
            decimal(int(metrics["sync/bytes"])).replace("bytes", "B"),
            f"{metrics['sync/bytes'] / metrics['sync/full_bytes']:.2%}",
            f"{metrics['step_time']:.0f} s",
            verdicts.get(metrics["sync/sampler_digest"], "DIFFER"),
        )
        self._print([_HEADER] * self._needs_header + [line])
        self._needs_header = False
        means = _rewards(metrics, "rewards/")
        details = means if len(means) > 1 else []
        details += _tools(metrics, "")
        if details:
            self._print([", ".join(details)], indent=6)

    def evaluation(self, step: int, metrics: Metrics) -> None:
        if self._is_hidden:
            return
        for key in (key for key in metrics if key.endswith("_reward_std")):
            prefix = key.removesuffix("reward_std")
            figures = [
                f"reward {_number(metrics[f'{prefix}reward'])}",
                f"length {metrics[f'{prefix}completions/mean_length']:,.0f}",
                f"cut {metrics[f'{prefix}completions/clipped_ratio']:.0%}",
            ]
            means = _rewards(metrics, f"{prefix}rewards/")
            figures += means * (len(means) > 1) + _tools(metrics, prefix)
            self._print([f"{printable(prefix[:-1])} at {step}: {', '.join(figures)}"], indent=6)

    def completions(self, rows: Sequence[LoggedCompletion]) -> None:
        for index, row in enumerate(rows):
            self._print(row.lines(with_prompt=not index or rows[index - 1].prompt != row.prompt))
            self._needs_header = True

    def _print(self, lines: Iterable[str], indent: int = 0, file: TextIO | None = None) -> None:
        file = file or self._lines
        for line in lines:
            for part in Text(line).wrap(self._console, WIDTH - indent):
                text = " " * indent + part.plain.rstrip()
                if not self._bar.disable and file.isatty():
                    self._console.out(text, highlight=False)  # Above the bar.
                else:
                    print(text, file=file, flush=True)

    def _display(self, name: str, bundle: dict[str, Any]) -> None:
        from IPython.display import display

        if name in self._displays:
            self._displays[name].update(bundle, raw=True)
        elif not self._is_hidden:
            self._displays[name] = display(bundle, raw=True, display_id=True)


def _rewards(metrics: Metrics, prefix: str) -> list[str]:
    """Lists each reward function's name and mean."""
    return [
        f"{printable(key.removeprefix(prefix).removesuffix('/mean'))} {_number(value)}"
        for key, value in metrics.items()
        if key.startswith(prefix) and key.endswith("/mean")
    ]


def _tools(metrics: Metrics, prefix: str) -> list[str]:
    if (calls := metrics.get(f"{prefix}tools/call_frequency")) is None:
        return []
    return [f"tool calls {calls:.2f}", f"failed {metrics[f'{prefix}tools/failure_frequency']:.0%}"]


def _number(value: float) -> str:
    return f"{value:.3f}" if math.isnan(value) or abs(value) < 1000 else f"{value:.1e}"
