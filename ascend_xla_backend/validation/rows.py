"""Reads and writes a table of measured times, in the format of measured.csv."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from ascend_xla_backend.errors import AscendError, Source
from ascend_xla_backend.files import read_text

MEASURED = Path(__file__).with_name("measured.csv")
MAX_ROWS = 10_000
_REQUIRED = ("id", "kernel", "device", "shape", "dtype", "schedule")
_TIMES = ("time_us", "uncertainty_us")
_NO_TIME = r"#?n/?a|nan|none|null|[-?\N{EN DASH}\N{EM DASH}]*"


@dataclass(frozen=True)
class Row:
    """One measured kernel, in the words of its table."""

    id: str
    kernel: str
    device: str
    shape: str
    dtype: str
    schedule: str
    grade: str = ""
    time_us: float | None = None
    uncertainty_us: float | None = None  # the standard error of the time


def read_rows(path: Path = MEASURED) -> list[Row]:
    """Reads a CSV file. Lines above its header are skipped, and `;` or a tab may part cells."""
    text = read_text(path)
    for delimiter in ",;\t":
        records = _records(text, delimiter, path)
        names = (list(map(_column, cells)) for _, cells in records)
        if header := next((x for x in names if set(_REQUIRED) <= set(x)), None):
            break
    else:
        raise AscendError(
            f"{path} has no header with the columns {', '.join(_REQUIRED)}.", fix="Add one."
        )
    if "time_us" not in header and (other := {"time", "time_s", "time_ms", "time_ns"} & {*header}):
        raise AscendError(
            f"{path} has a column {min(other)}.", fix="Give microseconds, as time_us."
        )
    rows = []
    for source, cells in records:
        values = dict(zip(header, cells, strict=False))
        if any(cells[len(header) :]) or not set(_REQUIRED) <= set(values):
            counts = f"this row has {len(cells)} cells, and the header {len(header)}"
            raise AscendError(f"{counts}.", source, fix=f"Quote any cell with {delimiter!r} in it.")
        time, uncertainty = (_time(x, values.get(x, ""), delimiter, source) for x in _TIMES)
        texts = {name: values[name] for name in _REQUIRED}
        grade = values.get("grade", "").upper()
        rows.append(Row(**texts, grade=grade, time_us=time, uncertainty_us=uncertainty))
        if len(rows) > MAX_ROWS:
            raise AscendError(f"{path} is over the limit of {MAX_ROWS:,} rows.", fix="Split it.")
    return rows


def format_rows(rows: Iterable[Row]) -> str:
    """Returns the text of a CSV file that `read_rows` reads back."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(x.name for x in fields(Row))
    writer.writerows(map(astuple, rows))
    return text.getvalue()


def _column(title: str) -> str:
    """Normalises a column's title, so that `Time (us)` is `time_us`."""
    text = title.casefold().replace("\N{GREEK SMALL LETTER MU}", "u")
    name = "_".join(re.findall(r"[^\W_]+", text))
    return "time_us" if re.fullmatch("time_?(in_)?(us|usec|microseconds)", name) else name


def _records(text: str, delimiter: str, path: Path) -> Iterator[tuple[Source, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield Source(str(path), reader.line_num), cells
    except csv.Error as error:
        source = Source(str(path), reader.line_num)
        raise AscendError(f"this is not CSV: {error}.", source, fix="Check its quotes.") from None


def _time(column: str, cell: str, delimiter: str, source: Source) -> float | None:
    """Parses a time. A decimal comma is taken only where it cannot separate thousands."""
    if re.fullmatch(_NO_TIME, cell.lower()):
        return None
    text = cell
    if re.fullmatch(r"\d{1,3}(,\d{3})+\.\d+", cell):
        text = cell.replace(",", "")
    elif delimiter == ";" or not re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        text = cell.replace(",", ".")
    try:
        if 0 < float(text) < math.inf or (float(text) == 0 and column == "uncertainty_us"):
            return float(text)
    except ValueError:
        pass
    raise AscendError(
        f"{column} is {cell!r}.", source, fix="Give a time such as 1506.5, or leave it empty."
    )
