"""Files of tuned schedules, by kernel, shape and chip."""

import fcntl
import json
import math
import os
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
    near: Collection[str] = (),
    stores: Iterable[PathLike] = (),
) -> Schedule | None:
    """The schedule that `tune` stored for a kernel and a shape, if there is one.

    Args:
        name, shape: As they were given to `tune`.
        target: As `emulate`'s chip. A shipped chip with no entry borrows one from the shipped chip
            that is nearest in its count of cores. They all have the same buffers.
        near: Sizes in `shape` that need not match. The entry that is nearest in them wins.
        stores: More files to search. On a tie the user's own store wins, and then the earliest.
    """
    chip, shape = target_chip(target), plain(shape)
    chips = {chip_key(chip): 0}
    if not chip.changes():
        chips = {x: 1 + abs(find_chip(x).groups - chip.groups) for x in shipped_names()} | chips

    def distance(entry: Entry) -> tuple[float, float]:
        gaps = (_gap(entry.shape[size], shape[size], size in near) for size in shape)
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


def _gap(stored: Any, wanted: Any, may_differ: bool) -> float:
    if stored == wanted:
        return 0
    are_sizes = all(isinstance(x, int | float) and x > 0 for x in (stored, wanted))
    return abs(math.log2(stored / wanted)) if may_differ and are_sizes else math.inf


def read_store(path: Path) -> tuple[Entry, ...]:
    """One that does not exist yet is empty."""
    return _parse(read_text(path), path) if path.exists() else ()


@lru_cache(maxsize=8)
def _parse(text: str, path: Path) -> tuple[Entry, ...]:
    try:
        content: Any = json.loads(text) if text.strip() else {"format": FORMAT, "schedules": []}
        version = content["format"]
        if version == FORMAT:
            return tuple(map(_entry, content["schedules"]))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise AscendError(
            f"{path} is not a file of tuned schedules: {fault}. Mend it, or move it away."
        ) from None
    raise AscendError(f"{path} has format {version!r}, and this version reads 1. Upgrade ling-jax.")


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
            entries = [x for x in read_store(path) if x.key != entry.key] + [entry]
            lines = ",\n".join(json.dumps(asdict(x)) for x in sorted(entries, key=lambda x: x.key))
            with new_file(path, overwrite=True) as staged:
                staged.write_text(f'{{"format": {FORMAT}, "schedules": [\n{lines}\n]}}\n')
        finally:
            os.close(folder)
