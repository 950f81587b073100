"""Writes functions.h: the steps of a library's functions, and the tables that describe them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ascend_xla_backend.exporter.interface import (
    ConstantPool,
    Grouping,
    arrays_of,
    groupings_of,
    workspace_bytes,
)
from ascend_xla_backend.exporter.kernel import launcher
from ascend_xla_backend.exporter.steps import StepWriter
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.steps import Branch, Loop


def functions_header(functions: Mapping[str, Executable], pool: ConstantPool) -> str:
    """Returns the text of functions.h, and fills the pool with the constants that it refers to."""
    groupings = groupings_of(functions.values())
    programs = [program for x in functions.values() for program in x.programs]
    lines = [
        "// The library's functions. Exported by ling-jax.",
        "#pragma once",
        "",
        "#include <algorithm>",
        "",
        *(f"Launcher {name};" for name in dict.fromkeys(map(launcher, programs))),
        "",
        "namespace {",
    ]
    for name, executable in functions.items():
        lines += ["", f"void steps_of_{name}([[maybe_unused]] Run& run) {{"]
        lines += [*StepWriter(executable, pool, groupings).lines(), "}", ""]
        lines += _array_tables(name, executable)

    first = next(iter(functions.values()))
    library = [
        "ASCEND_LIBRARY_VERSION",
        f'"{first.chip.base}"',
        max((program.groups for program in programs), default=0),
        first.ranks,
        _counted("kFunctions", len(functions)),
        _counted("kGroupings", len(groupings)),
        len(pool.data),
        "ascend_constants",
    ]
    lines += [
        "",
        *_table("AscendFunction kFunctions", [_function_row(*x) for x in functions.items()]),
        *_table("Steps* kSteps", [f"steps_of_{name}" for name in functions]),
        *_grouping_tables(groupings),
        f"constexpr AscendLibrary kLibrary = {_braced(library)};",
        "",
        "}  // namespace",
        "",
    ]
    return "\n".join(lines)


def _array_tables(name: str, executable: Executable) -> Iterator[str]:
    arrays = arrays_of(executable)
    shapes = {shape: f"shape_{n}_of_{name}" for n, shape in enumerate(_shapes(executable))}
    for shape, table in shapes.items():
        yield f"constexpr int64_t {table}[] = {_braced(shape)};"
    rows = []
    for number, buffer in enumerate(arrays):
        shape_fields = _counted(shapes.get(buffer.shape, ""), len(buffer.shape))
        is_read = number < len(executable.arguments)
        is_written = buffer.role != "argument"
        fields = f'"{buffer.name}"', f'"{buffer.dtype}"', shape_fields, buffer.size
        rows.append(_braced([*fields, int(is_read), int(is_written)]))
    yield from _table(f"AscendArray arrays_of_{name}", rows)
    if results := list(map(arrays.index, executable.results)):
        yield f"constexpr uint32_t results_of_{name}[] = {_braced(results)};"


def _shapes(executable: Executable) -> Iterable[tuple[int, ...]]:
    return dict.fromkeys(buffer.shape for buffer in arrays_of(executable) if buffer.shape)


def _function_row(name: str, executable: Executable) -> str:
    reads_conditions = any(isinstance(step, Loop | Branch) for step in executable.steps)
    fields = [
        f'"{name}"',
        _counted(f"arrays_of_{name}", len(arrays_of(executable))),
        _counted(f"results_of_{name}", len(executable.results)),
        workspace_bytes(executable),
        int(reads_conditions),
    ]
    return _braced(fields)


def _grouping_tables(groupings: Sequence[Grouping]) -> Iterator[str]:
    rows = []
    for number, grouping in enumerate(groupings):
        ranks = (rank for group in grouping for rank in group)
        yield f"constexpr uint32_t ranks_of_grouping_{number}[] = {_braced(ranks)};"
        rows.append(_braced([len(grouping[0]), f"ranks_of_grouping_{number}"]))
    yield from _table("AscendGrouping kGroupings", rows)


def _table(declaration: str, rows: Sequence[str]) -> list[str]:
    """C++ has no empty arrays, so a table with no rows is left out."""
    if not rows:
        return []
    return [f"constexpr {declaration}[] = {{", *(f"    {row}," for row in rows), "};"]


def _counted(table: str, rows: int) -> str:
    """Spells the two fields that refer to a table."""
    return f"{rows}, {table if rows else 'nullptr'}"


def _braced(fields: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, fields))}}}"
