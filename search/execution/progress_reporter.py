"""Reports progress while trials run: one line per ended trial, and on an interactive terminal a live table."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from mdfe.cli.console import can_redraw, console, print_message
from mdfe.cli.formatting import format_duration
from reports.schema import METRICS, RemainingWork, TrialState
from search.execution.controller import Controller
from search.study.trial import Trial

MAX_TABLE_ROWS = 16
# Without the live table, a line at this interval shows that a long trial is still running.
HEARTBEAT_SECONDS = 60.0
# Counting the remaining epochs takes time proportional to the number of trials, so its interval grows with them.
RECOUNT_SECONDS_PER_TRIAL = 0.005


class ProgressReporter:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._is_live = can_redraw()
        self._is_upper_bound = any(study.space.max_seeds for study in controller.studies.values())
        self._expected_epochs = controller.count_max_total_epochs()
        self._counted_at = self._printed_at = time.monotonic()
        # The time and the epoch count at the first event, so that the rate excludes the workers' start.
        self._first_sample: tuple[float, int] | None = None
        self.remaining_work = RemainingWork(epochs_left=self._expected_epochs, seconds_left=None)

    @contextmanager
    def show_progress(self) -> Iterator[None]:
        controller = self._controller
        controller.on_message, controller.on_progress = print_message, self._update_remaining_work_estimate
        controller.trial_manager.on_trial_end = self._print_outcome
        if self._is_live:
            with Live(console=console, get_renderable=self._render_table, refresh_per_second=2, transient=True):
                yield
        else:
            yield

    @property
    def _total_epochs(self) -> int:
        return max(self._expected_epochs, self._controller.epochs_trained)

    def _update_remaining_work_estimate(self) -> None:
        controller, now = self._controller, time.monotonic()
        trial_count = sum(len(study.trials) for study in controller.studies.values())
        if now - self._counted_at > trial_count * RECOUNT_SECONDS_PER_TRIAL:
            self._expected_epochs, self._counted_at = controller.count_max_total_epochs(), now
        self._first_sample = self._first_sample or (now, controller.epochs_trained)
        epochs_left = self._total_epochs - controller.epochs_trained
        self.remaining_work = RemainingWork(epochs_left=epochs_left, seconds_left=self._estimate_seconds_left())
        if not self._is_live and now - self._printed_at > HEARTBEAT_SECONDS:
            self._print_line("training")

    def _estimate_seconds_left(self) -> float | None:
        if not self._first_sample:
            return None
        (started_at, first_epoch_count), epoch_count = self._first_sample, self._controller.epochs_trained
        if not first_epoch_count < epoch_count < self._total_epochs:
            return None
        return (time.monotonic() - started_at) / (epoch_count - first_epoch_count) * (self._total_epochs - epoch_count)

    def _print_outcome(self, trial: Trial) -> None:
        outcome, objective = trial.outcome, self._controller.studies[trial.study].space.objective
        if outcome.status == TrialState.FINISHED:
            self._print_line(f"{trial.name}: {objective} {outcome.scores[objective]:.2f}")
        elif outcome.status != TrialState.PAUSED:  # Most trials of an open search pause, some of them several times.
            self._print_line(f"{trial.name}: {outcome.status.display_name} ({outcome.cause})")

    def _print_line(self, text: str) -> None:
        self._printed_at = time.monotonic()
        print_message(text if self._is_live else f"[{self._format_epoch_progress()}] {text}")

    def _format_epoch_progress(self) -> str:
        summary = f"{self._controller.epochs_trained:,}/{self._total_epochs:,} epochs"
        if seconds_left := self._estimate_seconds_left():
            summary += f", {'at most ' * self._is_upper_bound}{format_duration(seconds_left)} left"
        return summary

    def _render_table(self) -> Group:
        table = Table("Trial", "", "Epoch", "Loss", *METRICS, box=None)
        trials = list(self._controller.plan.running.values())  # A copy, since rich calls this from its own thread.
        for trial in trials[:MAX_TABLE_ROWS]:
            history, epoch_count = trial.history, trial.recipe.epochs
            scores = next((epoch["scores"] for epoch in reversed(history) if "scores" in epoch), None)
            table.add_row(
                Text(trial.name, no_wrap=True, overflow="ellipsis"),
                ProgressBar(epoch_count, len(history), width=10),
                f"{len(history)}/{epoch_count}",
                f"{history[-1]['losses']['loss']:.3f}" if history and history[-1]["losses"] else "",
                *(f"{scores[metric]:.2f}" if scores else "" for metric in METRICS),
            )
        table.columns[0].max_width = max(20, console.width - 52)
        return Group(table, Text(f"{self._format_epoch_progress()}; {len(trials)} running"))
