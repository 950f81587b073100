"""Reads a trace of requests from CSV or JSON Lines, in our own columns or a public trace's."""

import csv
import io
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import islice, zip_longest
from pathlib import Path

from ling_jax.errors import LingError
from ling_jax.files import parse_json, read_text
from ling_jax.models.config import MAX_CONTEXT
from ling_jax.planner.traffic import MAX_REQUESTS, Request

MAX_TRACE_MIB = 128
HASHED_BLOCK = 512  # the tokens that one of Mooncake's `hash_ids` stands for

Record = Mapping[str, object]


@dataclass(frozen=True)
class _Columns:
    """What one kind of trace calls its columns, in lower case, and its unit of time in seconds."""

    prompt: str
    output: str
    arrival: str = "timestamp"
    unit_s: float = 1.0


_KINDS = (
    _Columns("prompt", "output", "arrival_s"),
    _Columns("prompt_tokens", "output_tokens"),
    _Columns("prompt_tokens", "completion_tokens"),
    _Columns("input_tokens", "output_tokens"),
    _Columns("input_length", "output_length", unit_s=0.001),  # Mooncake
    _Columns("contexttokens", "generatedtokens"),  # Azure's, whose times are dates
    _Columns("request tokens", "response tokens"),  # BurstGPT
)


@dataclass(frozen=True)
class Trace:
    """A trace's requests. If it has times, they are in that order and start at 0."""

    requests: tuple[Request, ...]
    has_times: bool


def read_trace(path: Path) -> Trace:
    """Reads a trace. A reply of no tokens, as a failed request has, counts as one of one token."""
    records = list(islice(_records(path), MAX_REQUESTS + 1))
    if not 1 <= len(records) <= MAX_REQUESTS:
        found = f"over {MAX_REQUESTS:,}" if records else "no"
        raise LingError(f"{path} holds {found} requests. Give 1 to {MAX_REQUESTS:,}.")
    _, first = records[0]
    columns = _columns_of(first, path)
    has_times = columns.arrival in first
    block_ids: dict[str, int] = {}
    requests = []
    for line, record in records:
        try:
            requests.append(_request(record, columns, has_times, block_ids))
        except LingError as error:
            raise LingError(f"{path}:{line}: {error}") from None
    requests.sort(key=lambda request: request.arrival_s)
    start = requests[0].arrival_s
    has_times = requests[-1].arrival_s > start  # equal times give no rate
    return Trace(tuple(replace(x, arrival_s=x.arrival_s - start) for x in requests), has_times)


def _records(path: Path) -> Iterator[tuple[int, Record]]:
    """Yields each request's line number, and its values under keys in lower case."""
    text = read_text(path, max_mib=MAX_TRACE_MIB)
    rows = _json_rows(text, path) if text.lstrip().startswith(("{", "[")) else _csv_rows(text, path)
    for line, row in rows:
        if not isinstance(row, dict):
            raise LingError(f"{path}:{line}: this is not an object. Give one for each request.")
        yield line, {str(key).strip().lower(): value for key, value in row.items()}


def _json_rows(text: str, path: Path) -> Iterator[tuple[int, object]]:
    if text.lstrip().startswith("["):
        yield from enumerate(parse_json(text, str(path)), 1)
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield number, parse_json(line, str(path), number)


def _csv_rows(text: str, path: Path) -> Iterator[tuple[int, object]]:
    """Spreadsheets save with semicolons in some locales, and with tabs on request."""
    header, _, _ = text.lstrip().partition("\n")
    reader = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=header.count))
    rows = (cells for cells in reader if any(cell.strip() for cell in cells))
    try:
        names = next(rows, [])
        for cells in rows:
            yield reader.line_num, dict(zip_longest(names, cells[: len(names)], fillvalue=""))
    except csv.Error as error:
        raise LingError(f"{path}:{reader.line_num}: this is not CSV ({error}). Mend it.") from None


def _columns_of(record: Record, path: Path) -> _Columns:
    for columns in _KINDS:
        if columns.prompt in record and columns.output in record:
            names = (name for name in ("arrival_s", "timestamp") if name in record)
            arrival = next(names, columns.arrival)
            unit_s = columns.unit_s if arrival == "timestamp" else 1.0
            return replace(columns, arrival=arrival, unit_s=unit_s)
    raise LingError(
        f"{path} has the columns {', '.join(record):.200}, which give no request's lengths. Name "
        "them prompt and output, in tokens, and add arrival_s for the time in seconds."
    )


def _request(
    record: Record, columns: _Columns, has_times: bool, block_ids: dict[str, int]
) -> Request:
    prompt = max(1, _tokens(record, columns.prompt))
    output = max(1, _tokens(record, columns.output))
    arrival_s = _seconds(record, columns) if has_times else 0.0
    blocks = [
        (block_ids.setdefault(name, len(block_ids)), tokens) for name, tokens in _blocks(record)
    ]
    return Request(prompt, output, arrival_s, tuple(blocks))


def _blocks(record: Record) -> list[tuple[str, int]]:
    """Returns the names and lengths of the blocks that open a prompt."""
    if record.get("prefix_id") not in (None, ""):
        return [(f"prefix {record['prefix_id']}".strip(), _tokens(record, "prefix_tokens"))]
    hashes = record.get("hash_ids") or []
    if isinstance(hashes, str):
        hashes = hashes.strip("[] ").replace(",", " ").split()
    if not isinstance(hashes, list):
        raise LingError(f"hash_ids is {hashes!r:.60}. Give a list.")
    return [(f"hash {block}", HASHED_BLOCK) for block in hashes]


def _tokens(record: Record, key: str) -> int:
    number = _number(record.get(key))
    if not (0 <= number <= MAX_CONTEXT and number.is_integer()):
        raise LingError(
            f"{key} is {_shown(record, key)}. Give a whole number of tokens, up to {MAX_CONTEXT:,}."
        )
    return int(number)


def _seconds(record: Record, columns: _Columns) -> float:
    value = record.get(columns.arrival)
    if abs(number := _number(value)) < 1e15:
        return number * columns.unit_s
    try:
        date = datetime.fromisoformat(str(value).strip())
    except ValueError:
        found = _shown(record, columns.arrival)
        raise LingError(f"{columns.arrival} is {found}. Give a number, or an ISO date.") from None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


def _number(value: object) -> float:
    """Returns NaN for anything that is not a number, or the text of one."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return math.nan
    try:
        return float(value)
    except (ValueError, OverflowError):
        return math.nan


def _shown(record: Record, key: str) -> str:
    return f"{record[key]!r:.60}" if record.get(key, "") != "" else "missing"
