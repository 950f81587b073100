# ruff: noqa: E501
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ling_jax import LingError
from ling_jax.planner.traces import read_trace
from ling_jax.planner.traffic import Request

EXPECTED = (Request(100, 7, 0.0), Request(20, 300, 1.5))
SPELLINGS = {
    "ours": "arrival_s,prompt,output\n0,100,7\n1.5,20,300\n",
    "a spreadsheet's": '\ufeffPrompt; Output;"arrival_s";note\r\n\r\n20;300.0;11.5;x\r\n100;7;10;\r\n;;;\r\n',
    "tabs": "prompt\toutput\ttimestamp\n100\t7\t3\n20\t300\t4.5",
    "JSON Lines": '{"prompt": 100, "output": 7.0, "arrival_s": 0}\r\n\r\n{"prompt": 20, "output": 300, "arrival_s": 1.5}',
    "an array": '[{"prompt": 100, "output": 7, "arrival_s": 0},\n{"prompt": 20, "output": 300, "arrival_s": 1.5}]',
    "Mooncake's": '{"timestamp": 0, "input_length": 100, "output_length": 7}\n{"timestamp": 1500, "input_length": 20, "output_length": 300}',
    "Azure's": "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:59.0000000,100,7\n2023-11-16 18:16:00.5000000,20,300",
    "BurstGPT's": "Timestamp,Model,Request tokens,Response tokens\n5,a,100,7\n6.5,a,20,300",
}  # fmt: skip


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace"

    def read(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return read_trace(path)

    return read


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_reads_the_same(read, name):
    trace = read(SPELLINGS[name])
    assert trace.requests == EXPECTED and trace.has_times


def test_utf_16_and_a_trace_without_times(read):
    trace = read("prompt,output\n5,0\n", "utf-16")
    assert trace.requests == (Request(5, 1),) and not trace.has_times


def test_equal_prefixes_and_hashes_become_equal_blocks(read):
    named = read("prompt,output,prefix_id,prefix_tokens\n90,1,a,64\n90,1,,\n90,1,b,8\n90,1,a,64")
    assert [x.blocks for x in named.requests] == [((0, 64),), (), ((1, 8),), ((0, 64),)]
    lines = (f'{{"input_length": 600, "output_length": 1, "hash_ids": [7, {n}]}}' for n in (8, 9))
    first, second = read("\n".join(lines)).requests
    assert first.blocks[0] == second.blocks[0] and first.blocks[1] != second.blocks[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no requests"),
        ("in,out\n1,2", "columns in, out, which give no request's lengths"),
        ("prompt,output\n1,2\n\nhello,2", r"trace:4: prompt is 'hello'\. Give a whole number"),
        ("prompt,output\n1", "output is missing"),
        ("prompt,output\n-1,2", "prompt is '-1'"),
        ("prompt,output,arrival_s\n1,2,nan", "arrival_s is 'nan'"),
        ('{"prompt": 1, "output": 2}\n{"prompt": 1,', "trace:2"),
        ('{"prompt": 1, "output": 2}\n3', "not an object"),
        ('{"prompt": 1, "output": 2, "prefix_id": 0}', "prefix_tokens is missing"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(read, text, message):
    with pytest.raises(LingError, match=message):
        read(text)


@settings(max_examples=150)
@given(
    st.sampled_from(list(SPELLINGS.values())),
    st.integers(0, 150),
    st.text('{}[]",;\n\r-e.09 ', max_size=4),
)
def test_any_damage_is_read_or_refused_cleanly(read, text, place, damage):
    try:
        trace = read(text[:place] + damage + text[place + 1 :])
    except LingError:
        return
    assert all(x.prompt >= 1 and x.output >= 1 and x.arrival_s >= 0 for x in trace.requests)
