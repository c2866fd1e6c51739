"""A run in the terminal: a line for each step and, beneath them, a live bar."""

from typing import Any

from rich import progress
from rich.filesize import decimal

_HEADER = (
    "step  reward  tokens/pass  changed      sent  of a full copy  paused  drafter   time  digest"
)


class View(progress.Progress):
    def __init__(self, steps: int) -> None:
        columns = progress.MofNCompleteColumn(), progress.BarColumn(), progress.TimeElapsedColumn()
        super().__init__(progress.SpinnerColumn(), *columns, "{task.description}", transient=True)
        self.disable = not self.console.is_terminal
        self._task, self._header = self.add_task("loading and compiling", total=steps), [_HEADER]

    def show(self, metrics: dict[str, Any]) -> None:
        self.update(self._task, completed=metrics["step"])
        if "reward" not in metrics:  # A further iteration on the same rollouts.
            return
        busy, training, idle = (
            sum(
                x for key, x in metrics.items() if key.startswith("workers/") and key.endswith(kind)
            )
            for kind in ("/busy", "/training", "/idle")
        )
        workers = (
            f"workers: {busy:.0f} s sampling, {training:.0f} s on the drafter, {idle:.0f} s idle"
        )
        self.update(self._task, description=workers)
        sync = {name.removeprefix("sync/"): value for name, value in metrics.items()}
        full = decimal(sync["full_bytes"], precision=0)
        share = f"{sync['bytes'] / sync['full_bytes']:.2%} of {full}"
        drafter = metrics["rollout/drafter_version"]
        check = "match" if sync["trainer_digest"] == sync["sampler_digest"] else "DIFFER"
        line = (
            f"{metrics['step']:4}  {metrics['reward']:6.3f}  "
            f"{metrics['rollout/acceptance_length']:11.2f}  {sync['changed']:7.2%}  "
            f"{decimal(sync['bytes']):>8}{share:>17} {sync['sampler_paused']:4.2f} s  "
            f"{'-' if drafter is None else f'v{drafter}':>7} {metrics['step_time']:4.0f} s  "
            f"{sync['sampler_digest'][:8]} {check}"
        )
        print(*self._header, line, sep="\n", flush=True)
        self._header = []
