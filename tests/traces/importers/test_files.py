"""Files as people save them, and what is wrong with them."""

import gzip
import json

import numpy as np
import pytest
import zstandard

from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers import jsonl
from rolltape.traces.importers.dumps import import_dumps
from tests.support import cli
from tests.traces.importers.dumps import NEMO_RL, PLAIN, SLIME_SAMPLE, import_lines, listed, torch_zip, write_lines

UNNAMED = {name: value for name, value in PLAIN.items() if name != "id"}
LINE = json.dumps(UNNAMED).encode()
CLEAN = LINE + b"\n" + LINE + b"\n"
BOM = b"\xef\xbb\xbf"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.jsonl", BOM + CLEAN),
        ("joined.jsonl", (BOM + LINE + b"\n") * 2),
        ("crlf.jsonl", CLEAN.replace(b"\n", b"\r\n")),
        ("blank.jsonl", b"\n" + CLEAN.replace(b"\n", b"\n \r\n")),
        ("unended.txt", CLEAN.rstrip()),
        ("array.json", b"[%s,%s]" % (LINE, LINE)),
        ("pandas.jsonl", CLEAN.replace(b"[3, 4]", b"[3.0, 4.0]")),
        ("members.jsonl.gz", gzip.compress(LINE + b"\n") * 2),
        ("FRAMES.JSONL.ZST", zstandard.compress(LINE + b"\n") * 2),
    ],
)
def test_saved_another_way(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert listed(import_dumps(tmp_path / name, tmp_path / "t")) == [(n, [1, 2], [3, 4], [-0.5, -1.5]) for n in "12"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "is empty"),
        ("a.jsonl", CLEAN.decode().encode("utf-16"), "line 1 is not UTF-8"),
        ("a.json", json.dumps(PLAIN, indent=1).encode(), "jq -c"),
        ("a.jsonl", LINE + b"\n{oops}\n" + CLEAN, "line 2 is not valid JSON"),
        ("a.jsonl", CLEAN + b"3\n", "line 3: each line must hold a JSON object"),
        ("a.jsonl", b"[" * 100_000 + b"\n", "nested too deeply"),
        ("a.jsonl", b'{"tokens": [1]}', "lacks prompt_token_ids"),
        ("a.jsonl.gz", CLEAN, "not what the name says"),
        ("a.parquet", CLEAN, "not Parquet"),
        ("a.pt", CLEAN, "not from torch.save"),
        ("a.pt", torch_zip({"samples": [SLIME_SAMPLE | {"tokens": [1] * 5000}] * 5000}), "repeats the same tokens"),
        ("a.pkl", b"", "only slime's .pt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_leaves_nothing(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RolltapeError, match=f"{name}.*{message}"):
        import_dumps(tmp_path / name, tmp_path / "trace")
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logprobs": None}, "`logprobs` is missing"),
        ({"logprobs": [-1.0]}, "`logprobs` has 1 entries where 2"),
        ({"logprobs": [-1, "-2"]}, r"`logprobs\[1\]` must be a number"),
        ({"logprobs": [-1, False]}, r"`logprobs\[1\]` must be a number"),
        ({"logprobs": [-1, 1e39]}, r"`logprobs\[1\]` must be within float32"),
        ({"token_ids": [3, 2**31]}, r"`token_ids\[1\]` must be a whole number"),
        ({"token_ids": [3, -100]}, r"`token_ids\[1\]` must be a whole number"),
        ({"token_ids": [True, 4]}, r"`token_ids\[0\]` must be a whole number"),
        ({"token_ids": [3.5, 4]}, r"`token_ids\[0\]` must be a whole number"),
        ({"prompt_token_ids": "1 2"}, "`prompt_token_ids` must be a list"),
        ({"sampling": {"temperature": -1}}, "`sampling.temperature` must be from 0"),
        ({"sampling": {"seed": 2**64}}, "`sampling.seed` must be a whole number"),
        ({"engine": {"version": 0.18}}, "`engine.version` must be text"),
        ({"group": "\ud800"}, "`group` must be valid Unicode"),
        ({"top_logprobs": [[[1, -1.0]], [[1]]]}, "`top_logprobs` must hold a list of"),
        ({"versions": [1, 2], "version_starts": [0, 9]}, "`version_starts` must rise"),
        ({"trace": {"replay": {"mode": 3}}}, r"`trace.replay` is not as `export` writes it.*\.mode.*Correct it"),
        ({"id": "a"}, "the id 'a' is also that of .*line 1"),
    ],
)
def test_a_bad_line_is_reported_by_file_line_and_field(tmp_path, change, message):
    with pytest.raises(RolltapeError, match=f"dump.jsonl, line 2: {message}"):
        import_lines(tmp_path, PLAIN, UNNAMED | change)


def test_spellings_of_minus_infinity_and_unknown(tmp_path):
    logprobs = [-np.inf, -9999, "-Infinity", -1.7976931348623157e308, np.nan, None]
    [rollout] = import_lines(tmp_path, PLAIN | {"token_ids": [1] * 6, "logprobs": logprobs}).rollouts()
    np.testing.assert_equal(rollout.logprobs, [-np.inf] * 4 + [np.nan] * 2)
    assert rollout.unknown.tolist() == [False] * 5 + [True]


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstandard.compress])
def test_a_file_cut_off_by_a_crash(tmp_path, compress):
    random = np.random.default_rng(0)
    lines = [json.dumps(UNNAMED | {"prompt_token_ids": random.integers(9999, size=999).tolist()}) for _ in range(200)]
    path = tmp_path / {bytes: "a.jsonl", gzip.compress: "a.jsonl.gz", zstandard.compress: "a.jsonl.zst"}[compress]
    path.write_bytes(compress("\n".join(lines).encode())[:-20])
    with pytest.raises(RolltapeError, match=r"cut off.*--salvage"):
        import_dumps(path, tmp_path / "trace")
    trace = import_dumps(path, tmp_path / "trace", salvage=True)
    assert 170 < trace.rollout_count < 200
    assert trace.dropped == {"a file was cut off": 1}


def test_folders_and_globs_are_read_in_step_order(tmp_path):
    for step in (10, 9):
        write_lines(tmp_path / "logs" / "exp" / f"train_data_step{step}.jsonl", NEMO_RL)
    write_lines(tmp_path / "logs" / "exp" / "val_data_step0.jsonl", {"content": [["text"]]})
    for pattern in ("logs", "**/train_*.jsonl"):
        said = []
        trace = import_dumps([tmp_path / pattern] * 2, tmp_path / "trace", force=True, say=said.append)
        assert [rollout.id[:6] for rollout in trace.rollouts()] == ["step9/", "step9/", "step10", "step10"]
        assert any("val_data_step0" in remark for remark in said) == (pattern == "logs")


def test_lines_without_ids_are_numbered_across_files(tmp_path):
    files = [write_lines(tmp_path / name, UNNAMED, UNNAMED) for name in ("a.jsonl", "b.jsonl")]
    assert [rollout.id for rollout in import_dumps(files, tmp_path / "trace").rollouts()] == ["1", "2", "3", "4"]


def test_a_failed_import_keeps_the_trace_that_it_was_to_replace(tmp_path):
    trace = import_lines(tmp_path, PLAIN)
    bad = write_lines(tmp_path / "bad.jsonl", PLAIN, {})
    assert "--force" in cli("import", tmp_path / "dump.jsonl", "-o", tmp_path / "trace", code=2).stderr
    assert "line 2" in cli("import", bad, "-o", tmp_path / "trace", "--force", code=2).stderr
    inside = write_lines(tmp_path / "trace" / "in.jsonl", PLAIN)
    with pytest.raises(RolltapeError, match="would delete"):
        import_dumps(inside, tmp_path / "trace", force=True)
    assert listed(trace) == [("a", [1, 2], [3, 4], [-0.5, -1.5])]


def test_small_lines_that_ask_for_much_memory_are_refused(tmp_path, monkeypatch):
    tokens = {"token_ids": [1] * 5000, "logprobs": [-1] * 5000}
    with pytest.raises(RolltapeError, match="too uneven"):
        import_lines(tmp_path, PLAIN | tokens | {"top_logprobs": [[[1, -1]] * 5000] + [[]] * 4999})
    with pytest.raises(RolltapeError, match="20,000 turns"):
        episode = {"token_ids": [1] * 40_000, "inference_logprobs": [0] * 40_000, "loss_mask": [0, 1] * 20_000}
        import_lines(tmp_path, episode)
    monkeypatch.setattr(jsonl, "MAX_LINE_BYTES", 2**20)
    with pytest.raises(RolltapeError, match="line 1 is over 1 MiB"):
        import_lines(tmp_path, PLAIN | {"padding": " " * 2**20})


def test_more_engines_than_files_may_be_open(tmp_path):
    trace = import_lines(tmp_path, *(UNNAMED | {"model": f"m{number % 70}"} for number in range(140)))
    assert (trace.rollout_count, len(trace.sources), trace.finished) == (140, 70, True)
