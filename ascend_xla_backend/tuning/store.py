"""Files of tuned schedules, by kernel, shape and chip."""

import fcntl
import json
import math
import os
import re
import shutil
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import jax
from pydantic import ConfigDict, Field, JsonValue

from ascend_xla_backend.chip import Chip, ChipLike, find_chip, shipped_names
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import new_file, read_text, writing
from ascend_xla_backend.target import target_chip
from ascend_xla_backend.tuning.space import Keywords, Plain, Schedule, describe, plain
from ling_common.schema import Table, Violation, is_format, validate

FORMAT = 1
MODELLED = "modelled"
MEASURED = "measured"
# Blocks that were chosen for a larger size leave cores idle on a smaller one. The reverse is safe.
UP_TO_TWICE = (0, 2)

Shape = Keywords
PathLike = str | os.PathLike[str]

# The kernels that `tuned` has been asked about, whose answers JAX may hold in its traces.
_LOOKED_UP: set[str] = set()


@dataclass(frozen=True)
class Entry:
    """The best schedule of one kernel, at one shape, on one chip."""

    kernel: str
    shape: Schedule
    chip: str
    schedule: Schedule
    time_us: float
    timing: str = MODELLED  # or MEASURED, on a card

    @property
    def key(self) -> tuple[str, str, list[tuple[str, str]]]:
        return self.kernel, self.chip, sorted((k, f"{v!s:>12}") for k, v in self.shape.items())


def user_store() -> Path:
    """Returns the path of the user's own store."""
    if chosen := os.environ.get("ASCEND_SCHEDULES"):
        return Path(chosen).expanduser()
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Path(data, "ascend_xla_backend", "schedules.json")


def chip_key(chip: Chip) -> str:
    """Returns a chip's key in a store.

    A user's own chip goes by its figures, so that editing its file retires its schedules.
    """
    return f"{chip.base} {describe(chip.changes())}".strip()


def tuned(
    name: str,
    shape: Shape,
    target: ChipLike | None = None,
    *,
    near: Collection[str] | Mapping[str, tuple[float, float]] = (),
    stores: Iterable[PathLike] = (),
) -> Schedule | None:
    """Returns the schedule that `tune` stored for a kernel and a shape, if there is one.

    It may be called under `jax.jit`. If this process then tunes the kernel, it is traced again.

    Args:
        name, shape: As they were given to `tune`.
        target: As `emulate`'s chip. A shipped chip with no entry borrows one from the shipped chip
            that is nearest in its count of cores. They all have the same buffers.
        near: Sizes in `shape` that need not match. The entry that is nearest in them wins, of
            those that were tuned at no more than twice each size. A mapping gives each size its
            own least and greatest ratio of the stored size to the wanted one.
        stores: More files to search. On a tie the user's own store wins, and then the earliest.
    """
    _LOOKED_UP.add(name)
    shape = plain(shape)
    bounds = near if isinstance(near, Mapping) else dict.fromkeys(near, UP_TO_TWICE)
    chip = target_chip(target)

    def distance(entry: Entry) -> tuple[float, float]:
        gaps = (_gap(entry.shape[size], shape[size], bounds.get(size, (1, 1))) for size in shape)
        return sum(gaps), _chip_distance(chip, entry.chip)

    entries = (
        entry
        for path in _search_path(stores)
        for entry in read_store(path)
        if entry.kernel == name
        and entry.shape.keys() == shape.keys()
        and _chip_distance(chip, entry.chip) < math.inf
    )
    best = min(entries, key=distance, default=None)
    return dict(best.schedule) if best and distance(best)[0] < math.inf else None


def revision(stores: Iterable[PathLike] = ()) -> Hashable:
    """Returns a value that changes whenever what `tuned` reads does, for a cache's key.

    It costs one `stat` for each file, and also sees what other processes write.
    """
    states: list[Hashable] = []
    for path in _search_path(stores):
        try:
            status = path.stat()
        except OSError:
            states.append(None)
        else:
            states.append((status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size))
    return tuple(states)


def _search_path(stores: Iterable[PathLike]) -> list[Path]:
    return [user_store(), *map(Path, stores)]


@lru_cache(maxsize=256)
def _chip_distance(chip: Chip, key: str) -> float:
    """Returns how far the chip of a stored key is from `chip`, or infinity if it will not do.

    A key lists the figures that differed from the shipped ones when it was stored. Those may have
    been fitted again since, so one chip can have several keys.
    """
    if key == chip_key(chip):
        return 0
    base, _, listed = key.partition(" ")
    needed = set(describe(chip.own_changes()).split())
    allowed = set(describe(chip.figures()).split())
    if base == chip.base and needed <= set(listed.split()) <= allowed:
        return 0.5
    if not needed and key in shipped_names():
        return 1 + abs(find_chip(key).groups - chip.groups)
    return math.inf


def is_stored(
    name: str, shape: Shape, chip: Chip, store: PathLike | None, only_measured: bool = False
) -> bool:
    """Whether a store has an entry for exactly this shape and chip."""
    key = Entry(name, plain(shape), chip_key(chip), {}, 0).key
    entries = read_store(Path(store or user_store()))
    return any(x.key == key and (x.timing == MEASURED or not only_measured) for x in entries)


def _gap(stored: Plain, wanted: Plain, bounds: tuple[float, float]) -> float:
    """Returns how many doublings apart two sizes are, or infinity if they are out of bounds."""
    if stored == wanted:
        return 0
    if not (isinstance(stored, int | float) and isinstance(wanted, int | float)):
        return math.inf
    is_near = stored > 0 and wanted > 0 and bounds[0] <= stored / wanted <= bounds[1]
    return abs(math.log2(stored / wanted)) if is_near else math.inf


class _EntryTable(Table):
    """An entry in a file. Keys that this version does not know are allowed, and kept."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=True, coerce_numbers_to_str=True)

    shape: dict[str, JsonValue] = Field(description="an object")
    schedule: dict[str, JsonValue] = Field(description="an object")
    kernel: str = Field(description="text")
    chip: str = Field(description="text")
    time_us: float = Field(description="a number")
    # A release that does not know this key keeps it when it replaces the entry. So it repeats the
    # time, and counts only while the two agree.
    measured_us: JsonValue = None

    @property
    def entry(self) -> Entry:
        timing = MEASURED if self.measured_us == self.time_us else MODELLED
        shape = plain(self.shape)
        return Entry(self.kernel, shape, self.chip, plain(self.schedule), self.time_us, timing)


class _StoreFile(Table):
    model_config = ConfigDict(extra="allow")

    format: JsonValue
    schedules: list[_EntryTable] = Field(description="a list of entries")


class _Contents(NamedTuple):
    """A parsed store. `records` has the JSON of each entry, and `header` the file's other keys."""

    entries: tuple[Entry, ...]
    records: tuple[dict[str, JsonValue], ...]
    header: dict[str, JsonValue]


def read_store(path: Path) -> tuple[Entry, ...]:
    """Returns a store's entries. One that does not exist yet is empty."""
    return _read(path).entries


def _read(path: Path) -> _Contents:
    return _parse(read_text(path) if path.exists() else "", path)


@lru_cache(maxsize=8)
def _parse(text: str, path: Path) -> _Contents:
    def refusal(fault: str) -> AscendError:
        problem = f"{path} is not a file of tuned schedules: {fault}."
        return AscendError(problem, fix="Mend it, or move it away.")

    def explain(fault: Violation) -> AscendError:
        if fault.kind == "missing":
            return refusal(f"it lacks {fault.key!r}")
        return refusal(f"it has {fault.found} in place of {fault.wanted}")

    if not text.strip():
        return _Contents((), (), {})
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise refusal(str(error).rstrip(".")) from None
    version = data.get("format", FORMAT) if isinstance(data, dict) else FORMAT
    if not re.fullmatch(r"[1-9]\d*(\.0)?", str(version)):
        raise refusal(f"its format is {version!r}, in place of {FORMAT}")
    if not is_format(version, FORMAT):
        problem = f"{path} has format {version}, and this version reads {FORMAT}."
        raise AscendError(problem, fix="Upgrade ling-jax.")
    file = validate(_StoreFile, data, explain)
    try:
        entries = tuple(x.entry for x in file.schedules)
    except AscendError as error:
        raise refusal(error.message.rstrip(".")) from None
    records = tuple(data.pop("schedules"))
    return _Contents(entries, records, data)


def save(entry: Entry, path: Path) -> None:
    """Adds an entry to a store, replacing any with its key. Concurrent writers wait their turn."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            text = _with_entry(_read(path), entry)
            with new_file(path, overwrite=True) as staged:
                staged.write_text(text)
                if path.exists():
                    shutil.copymode(path, staged)
        finally:
            os.close(folder)
    if entry.kernel in _LOOKED_UP:
        # A lookup under jit is not in the key of the trace that made it, nor of any trace round
        # that one, and JAX cannot drop just those.
        _LOOKED_UP.clear()
        jax.clear_caches()


def _with_entry(contents: _Contents, new: Entry) -> str:
    """Returns a store's text with `new` in it, one entry to a line. Unknown keys are kept."""
    old = list(zip(contents.entries, contents.records, strict=True))
    replaced = next((record for entry, record in old if entry.key == new.key), {})
    kept = [(entry, record) for entry, record in old if entry.key != new.key]
    own = {key: value for key, value in replaced.items() if key != "measured_us"}
    own |= {key: value for key, value in asdict(new).items() if key != "timing"}
    if new.timing == MEASURED:
        own["measured_us"] = new.time_us
    ordered = sorted([*kept, (new, own)], key=lambda pair: pair[0].key)
    lines = ",\n".join(json.dumps(record) for _, record in ordered)
    header = json.dumps(contents.header | {"format": FORMAT}).removesuffix("}")
    return f'{header}, "schedules": [\n{lines}\n]}}\n'
