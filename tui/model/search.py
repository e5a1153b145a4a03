"""Finds the rollouts whose prompt or completion holds some text."""

import pyarrow as pa
import pyarrow.compute as pc

from rolltape.analysis.listing import Listing
from rolltape.analysis.pairing.join import Progress
from rolltape.traces.columns import Array, flat_values, lengths_of, offsets_of
from rolltape.tui.model.vocabulary import Vocabulary


def holding(listing: Listing, vocabulary: Vocabulary, text: str, progress: Progress) -> Array:
    """For each row of the listing, whether either side holds the text. Case is ignored."""
    rollouts = listing.rollouts
    chunks = [(listing.baseline, chunk) for chunk in listing.baseline.chunks]
    if candidate := listing.candidate:
        # Elsewhere the candidate's text is the baseline's.
        same = pc.field("baseline_chunk").is_valid() & pc.field("token_mismatch").is_null()
        same &= ~pc.field("prompt_differs") & (pc.field("candidate_tokens") == pc.field("baseline_tokens"))
        numbers = rollouts.filter(~same)["candidate_chunk"].drop_null().unique().to_pylist()
        chunks += [(candidate, candidate.chunks[number]) for number in numbers]
    found = []
    for done, (trace, chunk) in enumerate(chunks):
        progress(done, len(chunks))
        batch = trace.read(chunk)
        for name in ("prompt_token_ids", "token_ids"):
            matches = pc.match_substring(_texts(vocabulary, batch[name]), text, ignore_case=True)
            found.append(batch["id"].filter(matches))
    held: Array = pc.is_in(rollouts["id"], pa.chunked_array(found, pa.string()).combine_chunks()).to_numpy()
    return held


def _texts(vocabulary: Vocabulary, token_ids: pa.ListArray) -> pa.LargeStringArray:
    data, offsets = vocabulary.spell(flat_values(token_ids))
    ends = pa.py_buffer(offsets[offsets_of(lengths_of(token_ids))])
    return pa.LargeStringArray.from_buffers(len(token_ids), ends, data)
