"""Files of tuned schedules, by kernel, shape and chip."""

import fcntl
import json
import math
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from ascend_xla_backend.chip import DEFAULT_CHIP, Chip, ChipLike, find_chip, shipped_names
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import new_file, read_text, writing
from ascend_xla_backend.hook import current_chip
from ascend_xla_backend.tuning.space import Schedule, describe, plain

FORMAT = 1
# Blocks that were chosen for a larger size leave cores idle on a smaller one. The reverse is safe.
UP_TO_TWICE = (0, 2)

Shape = Mapping[str, Any]
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Entry:
    kernel: str
    shape: dict[str, Any]
    chip: str
    schedule: Schedule
    time_us: float  # modelled

    @property
    def key(self) -> tuple[str, str, list[tuple[str, str]]]:
        return self.kernel, self.chip, sorted((k, f"{v!s:>12}") for k, v in self.shape.items())


def user_store() -> Path:
    if chosen := os.environ.get("ASCEND_SCHEDULES"):
        return Path(chosen).expanduser()
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Path(data, "ascend_xla_backend", "schedules.json")


def target_chip(target: ChipLike | None) -> Chip:
    return find_chip(target or current_chip() or DEFAULT_CHIP)


def chip_key(chip: Chip) -> str:
    """A user's own chip goes by its figures, so that editing its file retires its schedules."""
    return f"{chip.base} {describe(chip.changes())}".strip()


def tuned(
    name: str,
    shape: Shape,
    target: ChipLike | None = None,
    *,
    near: Collection[str] | Mapping[str, tuple[float, float]] = (),
    stores: Iterable[PathLike] = (),
) -> Schedule | None:
    """The schedule that `tune` stored for a kernel and a shape, if there is one.

    Args:
        name, shape: As they were given to `tune`.
        target: As `emulate`'s chip. A shipped chip with no entry borrows one from the shipped chip
            that is nearest in its count of cores. They all have the same buffers.
        near: Sizes in `shape` that need not match. The entry that is nearest in them wins, of
            those that were tuned at no more than twice each size. A mapping gives each size its
            own least and greatest ratio of the stored size to the wanted one.
        stores: More files to search. On a tie the user's own store wins, and then the earliest.
    """
    chip, shape = target_chip(target), plain(shape)
    bounds = near if isinstance(near, Mapping) else dict.fromkeys(near, UP_TO_TWICE)
    chips = {chip_key(chip): 0}
    if not chip.changes():
        chips = {x: 1 + abs(find_chip(x).groups - chip.groups) for x in shipped_names()} | chips

    def distance(entry: Entry) -> tuple[float, float]:
        gaps = (_gap(entry.shape[size], shape[size], bounds.get(size, (1, 1))) for size in shape)
        return sum(gaps), chips[entry.chip]

    entries = (
        entry
        for path in [user_store(), *(Path(x) for x in stores)]
        for entry in read_store(path)
        if entry.kernel == name and entry.chip in chips and entry.shape.keys() == shape.keys()
    )
    best = min(entries, key=distance, default=None)
    return dict(best.schedule) if best and distance(best)[0] < math.inf else None


def is_stored(name: str, shape: Shape, chip: Chip, store: PathLike | None) -> bool:
    """For exactly this shape and chip."""
    key = Entry(name, plain(shape), chip_key(chip), {}, 0).key
    return any(entry.key == key for entry in read_store(Path(store or user_store())))


def _gap(stored: Any, wanted: Any, bounds: tuple[float, float]) -> float:
    if stored == wanted:
        return 0
    are_sizes = all(isinstance(x, int | float) and x > 0 for x in (stored, wanted))
    is_near = are_sizes and bounds[0] <= stored / wanted <= bounds[1]
    return abs(math.log2(stored / wanted)) if is_near else math.inf


def read_store(path: Path) -> tuple[Entry, ...]:
    """One that does not exist yet is empty."""
    return _read(path)[1]


def _read(path: Path) -> tuple[Mapping[str, Any], tuple[Entry, ...]]:
    """Its content, with the keys that this version does not know, and its entries."""
    return _parse(read_text(path) if path.exists() else "", path)


@lru_cache(maxsize=8)
def _parse(text: str, path: Path) -> tuple[Mapping[str, Any], tuple[Entry, ...]]:
    try:
        content: Any = json.loads(text) if text.strip() else {"format": FORMAT, "schedules": []}
        version = content["format"]
        if not re.fullmatch(r"[1-9]\d*(\.0)?", str(version)):
            raise ValueError(f"its format is {version!r}, in place of {FORMAT}")
        if float(version) == FORMAT:
            return content, tuple(map(_entry, content["schedules"]))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise AscendError(
            f"{path} is not a file of tuned schedules: {fault}. Mend it, or move it away."
        ) from None
    raise AscendError(f"{path} has format {version}, and this version reads 1. Upgrade ling-jax.")


def _entry(values: Mapping[str, Any]) -> Entry:
    shape, schedule = plain(values["shape"]), plain(values["schedule"])
    return Entry(
        str(values["kernel"]), shape, str(values["chip"]), schedule, float(values["time_us"])
    )


def save(entry: Entry, path: Path) -> None:
    """Replaces any entry with its key. Searches that end at the same time take turns."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            text = _with_entry(*_read(path), entry)
            with new_file(path, overwrite=True) as staged:
                staged.write_text(text)
                if path.exists():
                    shutil.copymode(path, staged)
        finally:
            os.close(folder)


def _with_entry(content: Mapping[str, Any], entries: Iterable[Entry], new: Entry) -> str:
    """A store's text, with an entry on each line. Keys that this version does not know are kept."""
    pairs = zip(entries, content["schedules"], strict=True)
    records = [(x.key, values) for x, values in pairs]
    old: dict[str, Any] = next((values for key, values in records if key == new.key), {})
    records = [x for x in records if x[0] != new.key] + [(new.key, old | asdict(new))]
    lines = ",\n".join(json.dumps(values) for _, values in sorted(records, key=lambda x: x[0]))
    others = {name: x for name, x in content.items() if name != "schedules"} | {"format": FORMAT}
    return f'{json.dumps(others)[:-1]}, "schedules": [\n{lines}\n]}}\n'
