"""Which rollouts are listed, and in what order."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltape.traces.columns import Array
from rolltape.tui.model.queries import fetch
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import Job

_COMPARED = {
    "id": "rollout",
    "severity": "severity",
    "first_divergence": "first div.",
    "divergent_tokens": "divergent",
    "tokens": "tokens",
    "mean_abs_diff": "mean |Δ|",
    "max_abs_diff": "max |Δ|",
}
_ALONE = {"row": "row", "id": "rollout", "prompt_tokens": "prompt", "tokens": "tokens", "mean_logprob": "mean logprob"}
# Shown where any rollout has them.
_OPTIONAL = {
    "finding": "finding",
    "weight_version": "version",
    "reward": "reward",
    "cached_tokens": "cached",
    "finish_reason": "finish",
}


def columns_of(session: Session) -> dict[str, str]:
    """Titles by column name."""
    rollouts = session.listing.rollouts
    present = {name: title for name, title in _OPTIONAL.items() if rollouts[name].null_count < len(rollouts)}
    return (_COMPARED if session.comparison else _ALONE) | present


@dataclass(frozen=True)
class Selection:
    column: str
    descending: bool
    condition: str = ""
    text: str = ""

    def rows(self, session: Session, job: Job, limit: int | None = None) -> Array:
        # The newline ends any comment in the condition.
        query = f"SELECT row FROM rollouts WHERE ({self.condition or 'true'}\n) "
        query += f"ORDER BY {self.column} {'DESC' if self.descending else 'ASC'} NULLS LAST, row"
        rows: Array = fetch(session, query, job, limit).column(0).to_numpy()
        if self.text:
            rows = rows[session.holding(self.text, job.progress)[rows]]
        return rows


def listed(session: Session, rows: Array) -> pa.Table:
    """The rows as the table shows them. Rollouts that diverge are marked, and the rest recede."""
    table = session.listing.rollouts.select(list({"row": ""} | columns_of(session))).take(np.asarray(rows, np.int64))
    if not session.comparison:
        return table
    diverged = pc.greater_equal(table["severity"], 1).fill_null(False)
    table = table.append_column("mark", pc.if_else(diverged, "✗", ""))
    rest = "muted" if session.comparison.verdict == "diverged" else ""
    return table.append_column("role", pc.if_else(diverged, "", rest))
