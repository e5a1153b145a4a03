"""How often a token has occurred before: what penalties act on."""

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.traces.columns import Array


def occurrences(case: Case, ids: Array, indices: Array | slice = slice(None)) -> tuple[Array, Array]:
    """For `ids` [tokens, k]: how many times each was generated before that token, and whether the prompt has it."""
    counts, in_prompt = np.zeros(ids.shape, np.int32), np.zeros(ids.shape, bool)
    rows, positions = case.rows[indices], case.positions[indices]
    for row in np.unique(rows):
        rollout, asked = case.baseline.rollouts[row], slice(*np.searchsorted(rows, [row, row + 1]))
        # Sorted by id and then position, an id's earlier occurrences lie between two keys.
        keys = np.sort(rollout.token_ids.astype(np.int64) << 32 | np.arange(len(rollout.token_ids)))
        first = ids[asked].astype(np.int64) << 32
        counts[asked] = np.searchsorted(keys, first | positions[asked, None]) - np.searchsorted(keys, first)
        in_prompt[asked] = np.isin(ids[asked], rollout.prompt_token_ids)
    return counts, in_prompt
