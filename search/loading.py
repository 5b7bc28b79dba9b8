"""A recorded study as Python objects."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import optuna
    import pandas as pd

    from reports.storage.study_records import StoredStudy


class LoadedStudy:
    """A study as it was recorded when it was loaded."""

    def __init__(self, study: StoredStudy) -> None:
        self._study, self._record = study, study.record
        self.name, self.title, self.is_complete = study.record.name, study.name, study.record.complete

    def __repr__(self) -> str:
        return f"<LoadedStudy {self.title!r}>"

    @functools.cached_property
    def trials(self) -> pd.DataFrame:
        """A row for each trial, with its scores, costs, its row's `verdict`, and `params_KEY` for each varied key."""
        import pandas as pd

        from reports.rendering.json_output import build_comparisons_json
        from reports.schema import SCORE_NAMES

        verdicts = {entry["row"]: entry["verdict"] for entry in build_comparisons_json(self._study.analysis)}
        verdicts[self._record.reference] = "reference"
        return pd.DataFrame(
            {
                "row": row.name,
                "seed": trial.seed,
                "confirms": trial.confirms,
                "status": trial.outcome.status.value,
                "epoch": trial.outcome.epoch,
                **{name: trial.outcome.scores.get(name, float("nan")) for name in SCORE_NAMES},
                "verdict": verdicts.get(row.name),
                "gpu_hours": trial.outcome.hours,
                "parameters": trial.outcome.parameters or None,
                "flops": trial.outcome.flops or None,
                "cause": trial.outcome.cause or None,
                "recipe": row.recipe | {"seed": trial.seed},
                "key": trial.key,
                **{f"params_{key}": value for key, value in row.settings.items()},
            }
            for row in self._record.rows
            for trial in row.trials
        )

    @functools.cached_property
    def curves(self) -> pd.DataFrame:
        """A row for each epoch of each trial, with its losses and learning rate. Scores are NaN where not evaluated."""
        import pandas as pd

        epochs = [
            {"row": row.name, "seed": trial.seed, "key": trial.key, "epoch": epoch["epoch"]}
            | {"learning_rate": epoch["rate"], **epoch["losses"], **epoch.get("scores", {})}
            for row in self._record.rows
            for trial in row.trials
            for epoch in self._study.get_history(trial.key)[: trial.outcome.epoch]
        ]
        return pd.DataFrame(epochs, columns=None if epochs else ["row", "seed", "key", "epoch", "learning_rate"])

    @property
    def recommendation(self) -> dict[str, Any]:
        """`study`, `row` and `reason`, as in `--json`. `row` is None if no row is recommended."""
        from reports.rendering.json_output import build_recommendation_json

        return build_recommendation_json(self._study.analysis)

    def to_optuna(self) -> optuna.Study:
        """Return an in-memory Optuna study with the trials and their curves. Paused trials are PRUNED there."""
        from search.schedulers.bayesian.optuna_study import export_study

        return export_study(self._record, self._study.get_history)


def load_study(
    name: str, *, output: str | Path = "runs", storage: str | Path | None = None, tracking_uri: str | None = None
) -> LoadedStudy:
    """Read a study as `python -m reports NAME` does, and write nothing. An unknown `name` raises `InputError`."""
    from reports.storage.lookup import StudyLookup

    lookup = StudyLookup(Path(output).expanduser(), None if storage is None else str(storage), tracking_uri)
    return LoadedStudy(lookup.find_study(str(name)))
