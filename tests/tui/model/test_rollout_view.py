import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from rolltape.tui.model.formatting import visible
from rolltape.tui.model.rollout_view import DecodedText
from tests.tui.stage import encode

TEXTS = st.lists(
    st.sampled_from([" sea", "x", " ", "\n", "\t", "日", "é", "e\u0301", "😀", "👨‍👩‍👧", "❤️", "\x1b"])
).map("".join)


@given(text=TEXTS, width=st.integers(8, 30))
def test_lines_fit_and_hold_every_character_once(vocabulary, text, width):
    ids = encode(text)
    decoded = DecodedText(vocabulary, ids)
    lines = [list(decoded.pieces(line)) for line in decoded.wrap(range(len(ids)), width)]
    assert "".join(piece for line in lines for piece, _ in line) == visible(text)
    assert {token for line in lines for _, tokens in line for token in tokens} == set(range(len(ids)))
    for line in lines:
        whole = "".join(piece for piece, _ in line)
        assert sum(cell_len(piece) for piece, _ in line) == cell_len(whole) <= width
        assert "↵" not in whole[:-1]


@given(data=st.binary(max_size=40))
def test_any_bytes_can_be_shown(vocabulary, data):
    decoded = DecodedText(vocabulary, np.frombuffer(data, np.uint8))
    assert decoded.starts == sorted(decoded.starts)
    assert (decoded.starts[0], decoded.starts[-1]) == (0, len(decoded.text))
    assert not any(ord(character) < 32 or 0x7F <= ord(character) < 0xA0 for character in decoded.text)
    decoded.text.encode()


def test_tokens_that_split_a_character_share_it(vocabulary):
    decoded = DecodedText(vocabulary, encode("1日2"))
    assert list(decoded.pieces(range(3))) == [("1", range(1)), ("日", range(1, 4)), ("2", range(4, 5))]
    assert vocabulary.label(encode("日")[0]) == "\\xe6"
    assert vocabulary.label(encode(" sea")[0]) == "·sea"
