"""The shared reader, writer and validator."""

from pathlib import Path
from typing import Annotated

import pytest

from ling_common.atomic import new_file, new_folder
from ling_common.errors import UserError
from ling_common.schema import Number, Table, Whole, number_from, validate, whole_from
from ling_common.text import parse_toml, read_text


class Mine(UserError):
    pass


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a").write_bytes("é\r\n中\rc\n".encode(encoding))
    assert read_text(tmp_path / "a", Mine, 1) == "é\n中\nc\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"one\ncaf\xe9", "a:2: this is not UTF-8"),
        (b"some\0thing", "NUL bytes"),
        (b"x" * (2**20 + 1), "over the limit of 1 MiB"),
    ],
    ids=["latin-1", "binary", "large"],
)
def test_what_is_not_text_is_refused_with_the_callers_error(tmp_path, data, message):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(Mine, match=message) as caught:
        read_text(tmp_path / "a", Mine, 1)
    assert str(caught.value) == f"{caught.value.problem} {caught.value.fix}"


def test_deep_toml_is_blamed_on_the_file():
    with pytest.raises(Mine, match=r"a\.toml nests too deeply"):
        parse_toml("a = " + "[" * 100_000, "a.toml", Mine)


def test_a_folder_appears_whole_or_not_at_all_and_has_one_writer(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(KeyError), new_folder(out, Mine) as staged:
        (staged / "half").touch()
        raise KeyError
    assert list(tmp_path.iterdir()) == []

    (tmp_path / ".out.partial/contents/out/left_by_a_killed_run").mkdir(parents=True)
    with new_folder(out, Mine) as staged:
        (staged / "whole").touch()
        with pytest.raises(Mine, match="Another process"), new_folder(out, Mine):
            pass
        assert not out.exists()
    assert sorted(tmp_path.rglob("*")) == [out, out / "whole"]


def test_nothing_is_replaced_unasked(tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(Mine, match="already exists"), new_folder(tmp_path / "empty", Mine):
        pass
    with new_folder(tmp_path / "empty", Mine, may_be_empty=True) as staged:
        (staged / "a").write_text("old")
    path = tmp_path / "empty/a"
    with pytest.raises(Mine, match="already exists"), new_file(path, Mine):
        pass
    with pytest.raises(Mine, match="Cannot write"), new_file(path / "below", Mine):
        pass
    with new_file(path, Mine, overwrite=True) as staged:
        staged.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new"


class Part(Table):
    size: Annotated[Whole, whole_from(1, 8)]
    share: Annotated[Number, number_from(0, 1)] = 1.0


class Machine(Table):
    parts: list[Part]


def explain(fault):
    return Mine(f"{fault.kind} {fault.location} {fault.found}.", fix=fault.fix)


def test_a_number_may_be_written_either_way():
    [part] = validate(Machine, {"parts": [{"size": 4.0, "share": 1}]}, explain).parts
    assert (repr(part.size), repr(part.share)) == ("4", "1.0")


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"size": 4.5}, "invalid ('parts', 0, 'size') 4.5. Give a whole number from 1 to 8."),
        ({"size": True}, "invalid ('parts', 0, 'size') True. Give a whole number from 1 to 8."),
        (
            {"size": 1, "share": "1"},
            "invalid ('parts', 0, 'share') '1'. Give a number from 0 to 1.",
        ),
        ({}, "missing ('parts', 0, 'size') missing. Give a whole number from 1 to 8."),
        ({"sise": 1}, "unknown ('parts', 0, 'sise') . Write `size`."),
        (7, "invalid ('parts', 0) 7. Give a table of keys."),
    ],
)
def test_a_violation_has_its_place_its_value_and_the_fix(part, message):
    with pytest.raises(Mine) as caught:
        validate(Machine, {"parts": [part]}, explain)
    assert str(caught.value) == message


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with new_folder(Path(), Mine, may_be_empty=True) as staged:
        (staged / "file").write_text("text")
    assert Path("file").read_text() == "text"
