"""The comparisons report each kind of break, and accept each kind of growth."""

from dataclasses import dataclass, make_dataclass
from typing import Annotated

import pytest
import typer

from tests.release.compare import command_breaks, json_breaks, only_keys_of, python_breaks
from tests.release.describe import describe, describe_command


def breaks_between(old, new):
    return "; ".join(python_breaks(describe(old), describe(new)))


def original(a, b=1, *, c=2, _private=None):
    pass


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (lambda a, b=1: 0, "parameter c is gone"),
        (lambda x, b=1, *, c=2: 0, "parameter a is gone"),
        (lambda a, c=2, b=1: 0, "positional parameters were"),
        (lambda a, *, b=1, c=2: 0, "positional parameters were"),
        (lambda a, /, b=1, *, c=2: 0, "a can no longer be passed by name"),
        (lambda a, b=3, *, c=2: 0, "default of b was 1"),
        (lambda a, b, *, c=2: 0, "b is now required"),
        (lambda a, b=1, *, c=2, d: 0, "new parameter d is required"),
        (3, "it was a function"),
    ],
)
def test_a_broken_signature_is_reported(new, message):
    assert message in breaks_between(original, new)


@pytest.mark.parametrize("new", [lambda a, b=1, d=0, *, c=2, e=0: 0, lambda a=0, b=1, c=2, **k: 0])
def test_a_signature_may_grow_and_lose_private_parameters(new):
    assert breaks_between(original, new) == ""


def test_variadic_parameters_must_receive_what_they_did():
    assert "var_keyword is gone" in breaks_between(lambda *a, **k: 0, lambda *a: 0)
    assert "positional parameters" in breaks_between(lambda *a: 0, lambda b=0, *a: 0)


@dataclass
class Point(ValueError):
    x: int

    @property
    def size(self):
        pass

    def move(self, by=1):
        pass

    def __iter__(self):
        pass


def test_a_class_may_move_and_grow():
    grown = make_dataclass("Grown", [("y", int, 0)], bases=(Point,), namespace={"z": lambda _: 0})
    assert breaks_between(Point, grown) == ""


def test_a_broken_class_is_reported():
    members = {"size": lambda self: 0, "move": lambda self, by=2: 0}
    found = breaks_between(Point, make_dataclass("Point", ["y"], namespace=members))
    for gone in ("parameter x", "field x", "attribute size", "method __iter__", "class ValueError"):
        assert f"{gone} is gone" in found
    assert "move: the default of by" in found


def options_of(function):
    app = typer.Typer(add_completion=False)
    app.command()(function)
    return describe_command(typer.main.get_command(app))


def old_command(
    source: str,
    size: Annotated[float, typer.Option("--size", "-s", envvar="SIZE")] = 1,
    stop: list[str] | None = None,
    fast: bool = True,
):
    pass


def test_a_command_may_gain_options_and_rename_its_variables():
    def new(
        folder: str,
        width: Annotated[float, typer.Option("--width", "--size", "-s", envvar="SIZE")] = 1,
        stop: list[str] | None = None,
        fast: bool = True,
        more: int = 0,
    ):
        pass

    assert command_breaks(options_of(old_command), options_of(new)) == []


def test_a_broken_command_is_reported():
    def new(
        source: str,
        out: str,
        size: Annotated[int, typer.Option(min=1)] = 2,
        stop: str | None = None,
        fast: str = "yes",
    ):
        pass

    found = "; ".join(command_breaks(options_of(old_command), options_of(new)))
    for message in (
        "option -s is gone",
        "option --no-fast is gone",
        "argument 2 is required",
        "default of --size was 1",
        "--size value 0 is gone",
        "--size value 0.5 is gone",
        "--size no longer reads SIZE",
        "--stop can no longer be repeated",
        "--fast is no longer the same switch",
    ):
        assert message in found


def test_json_may_gain_keys_but_not_lose_or_retype_them():
    old = {"rows": [{"time": 1, "note": None}]}
    assert json_breaks(old, {"rows": [{"time": 2.5, "note": "a", "new": 0}], "more": 1}) == []
    assert json_breaks(old, {"rows": [{"time": 1}]}) == ["the key $.rows[].note is gone"]
    assert json_breaks(old, {"rows": [{"time": "1", "note": None}]}) == [
        "the key $.rows[].time as number is gone"
    ]
    assert json_breaks(old, {"rows": []})


def test_values_are_compared_without_the_new_keys():
    old = {"rows": [{"size": 1}]}
    assert only_keys_of(old, {"rows": ({"size": 1, "new": 2},), "more": 3}) == old
    for new in ({"rows": [{"size": 2}]}, {"rows": [{}]}, {"rows": [{"size": 1}] * 2}, {}):
        assert only_keys_of(old, new) != old
