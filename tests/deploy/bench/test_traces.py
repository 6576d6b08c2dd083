import pytest

from baton.common.errors import UserError
from baton.deploy.bench.traces import read_trace


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n\n").rstrip(),
        lambda text: text.replace("1100", '"1100"').replace("1024", "1024.0"),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(trace, saved):
    rows = list(read_trace(trace))
    trace.write_bytes(saved(trace.read_text()).encode())
    assert list(read_trace(trace)) == rows and len(rows) == 4


def test_rows_without_hash_ids_share_no_block(tmp_path):
    path = tmp_path / "trace.jsonl"
    row = '{"timestamp": 0, "input_length": 600, "output_length": 1%s}\n'
    path.write_text(row % "" * 2 + row % ', "hash_ids": [1, 2]' * 2)
    assert [row.hash_ids for row in read_trace(path)] == [(1, 2), (3, 4), (5, 6), (5, 6)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"timestamp,input_length,output_length\n0,1,1\n", "Line 1 .* one JSON object"),
        (b'\n{"timestamp": 0, "input_length": 5}', "Line 2 .* `output_length`"),
        (b'{"timestamp": "nan", "input_length": 5, "output_length": 1}', "timestamp"),
        (b'{"timestamp": 0, "input_length": 1e12, "output_length": 1}', "input_length"),
        ("{}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line_and_cause(tmp_path, content, message):
    (tmp_path / "trace").write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(read_trace(tmp_path / "trace"))
