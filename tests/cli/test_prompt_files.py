"""Prompt files in each format that people save them in."""

import pytest

from ling_jax import LingError, SamplingParams
from ling_jax.cli.jobs import PromptOptions, read_jobs


def read(folder, name, text):
    (folder / name).write_text(text.replace("\n", "\r\n"), "utf-8-sig")
    return read_jobs(folder / name, PromptOptions(SamplingParams(max_tokens=9), raw=True))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", 'Prompt,max_tokens,ignore_eos\n"1, ""2""\n3",4,FALSE\n\n,,\n56,,\n'),
        ("p.CSV", 'max_tokens; prompt\n4; "1, ""2""\n3"\n;56'),
        ("p.tsv", 'prompt\tmax_tokens\n"1, ""2""\n3"\t4\n56'),
        ("p.json", '[\n {"prompt": "1, \\"2\\"\\n3", "max_tokens": 4},\n "56"\n]\n'),
        ("p.json", '[{"prompt": "1, \\"2\\"\\n3", "max_tokens": 4}, "56"]'),
        ("p.json", '{"prompt": "1, \\"2\\"\\n3", "max_tokens": 4}\n"56"'),
        ("prompts", '[{"prompt": "1, \\"2\\"\\n3", "max_tokens": 4},\n"56"]'),
    ],
)
def test_every_format_gives_the_same_jobs(tmp_path, caplog, name, text):
    jobs = read(tmp_path, name, text)
    assert [(job.prompt, job.params.max_tokens) for job in jobs] == [('1, "2"\n3', 4), ("56", 9)]
    assert not caplog.messages


def test_a_list_of_ids_is_one_prompt(tmp_path):
    assert [job.prompt for job in read(tmp_path, "p.json", "[5, 17]")] == [[5, 17]]


def test_a_key_that_is_not_used_is_warned_of_once(tmp_path, caplog):
    read(tmp_path, "p.jsonl", '{"prompt": "a", "temprature": 1, "max_new_tokens": 2}\n' * 2)
    first, second = caplog.messages
    assert first.endswith(
        "p.jsonl:1: the key 'temprature' is not used. Did you mean `temperature`?"
    )
    assert second.endswith("Did you mean `max_tokens`?")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.csv", "question\nHi", "no `prompt` column"),
        ("p.csv", "prompt\n", "has no prompts"),
        ("p.csv", "prompt\nHi, you", r"p.csv:2: the row has more cells"),
        ("p.csv", 'prompt\n"Hi', "invalid CSV"),
        ("p.json", '[\n"a",\n]', r"p.json:3: invalid JSON"),
        ("p.json", '["a", {"text": "b"}]', "item 2: a line needs exactly one"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_at_its_fault(tmp_path, name, text, message):
    with pytest.raises(LingError, match=message):
        read(tmp_path, name, text)
