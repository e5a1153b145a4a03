"""Which rollouts are listed, in what order, and with which columns."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from rolltape.analysis.pairing.join import Progress
from rolltape.traces.columns import Array, flat_values, lengths_of, offsets_of
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import BackgroundTask
from rolltape.tui.model.vocabulary import Vocabulary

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


def column_titles(session: Session) -> dict[str, str]:
    rollouts = session.listing.rollouts
    present = {name: title for name, title in _OPTIONAL.items() if rollouts[name].null_count < len(rollouts)}
    return (_COMPARED if session.comparison else _ALONE) | present


@dataclass(frozen=True)
class ListQuery:
    sort_by: str
    descending: bool
    condition: str = ""  # in SQL
    text: str = ""  # to find in the prompt or the completion

    def run(self, session: Session, task: BackgroundTask, limit: int | None = None) -> pa.Table:
        order = f"{self.sort_by} {'DESC' if self.descending else 'ASC'} NULLS LAST, row"
        # The newline ends any comment in the condition.
        sql = f"SELECT row FROM rollouts WHERE ({self.condition or 'true'}\n) ORDER BY {order}"
        rows = session.query(sql, task, limit).column(0).to_numpy()

        if self.text:
            if self.text not in session.last_search:
                session.last_search.clear()
                session.last_search[self.text] = _search(session, self.text, task.report)
            rows = rows[session.last_search[self.text][rows]]

        table = session.listing.rollouts.select(list(column_titles(session))).take(rows.astype(int))
        return _marked(table) if session.comparison else table


def _marked(table: pa.Table) -> pa.Table:
    """Rollouts that diverge are marked, and beside them the rest recede."""
    diverged = pc.greater_equal(table["severity"], 1).fill_null(False)
    other_role = "muted" if pc.any(diverged).as_py() else ""

    table = table.append_column("mark", pc.if_else(diverged, "✗", ""))
    return table.append_column("role", pc.if_else(diverged, "", other_role))


def _search(session: Session, text: str, progress: Progress) -> Array:
    """For each row of the listing, whether either side holds the text. Case is ignored."""
    baseline, candidate, rollouts = session.listing.baseline, session.listing.candidate, session.listing.rollouts
    chunks = [(baseline, chunk) for chunk in baseline.chunks]

    if candidate:
        same_text = (
            pc.field("baseline_chunk").is_valid()
            & pc.field("token_mismatch").is_null()
            & ~pc.field("prompt_differs")
            & (pc.field("candidate_tokens") == pc.field("baseline_tokens"))
        )
        numbers = rollouts.filter(~same_text)["candidate_chunk"].drop_null().unique()
        chunks += [(candidate, candidate.chunks[number]) for number in numbers.to_pylist()]

    ids = []
    for done, (trace, chunk) in enumerate(chunks):
        progress(done, len(chunks))
        batch = trace.read(chunk)
        for column in ("prompt_token_ids", "token_ids"):
            matches = pc.match_substring(_texts(session.vocabulary, batch[column]), text, ignore_case=True)
            ids.append(batch["id"].filter(matches))

    found: Array = pc.is_in(rollouts["id"], pa.chunked_array(ids, pa.string()).combine_chunks()).to_numpy()
    return found


def _texts(vocabulary: Vocabulary, token_ids: pa.ListArray) -> pa.LargeStringArray:
    data, offsets = vocabulary.spell(flat_values(token_ids))
    ends = pa.py_buffer(offsets[offsets_of(lengths_of(token_ids))])
    return pa.LargeStringArray.from_buffers(len(token_ids), ends, data)
