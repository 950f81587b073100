"""Writes a self-test's folder: a report to attach to a bug, and the sources of what failed."""

import os
import platform
import re
import subprocess
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.exporting import export
from ascend_xla_backend.runtime.acl.cann import Cann
from ascend_xla_backend.selftest.finding import CardFacts
from ascend_xla_backend.selftest.runner import Limits, Result
from ascend_xla_backend.selftest.trial import chip_of, draw_operands
from ascend_xla_backend.version import backend_version

REPORT = "report.md"
COMMAND = "python -m ascend_xla_backend selftest"
# Nothing else of the environment is reported, since it may hold secrets.
_VARIABLES = ("PTO_INCLUDE", "BISHENG_FLAGS", "ASCEND_RT_VISIBLE_DEVICES")
_PACKAGES = ("ling-jax", "jax", "jaxlib", "numpy")
_CANN_VERSIONS = ("version.cfg", "version.info", "compiler/version.info")
_DRIVER_VERSION = Path("/usr/local/Ascend/driver/version.info")
_TOOL_SECONDS = 20
_MAX_VERSION = 300  # characters


def tally(results: Sequence[Result]) -> str:
    """Returns how many rungs had each outcome, and which failed first."""
    counts = Counter(result.finding.outcome for result in results)
    text = ", ".join(f"{outcome}: {count}" for outcome, count in counts.items()).capitalize()
    first = next((x.rung for x in results if x.finding.has_failed), None)
    return f"{text}." + (f" The first to fail tries {first.tries}." if first else "")


def write_report(
    folder: Path, results: Sequence[Result], cann: Cann, limits: Limits, unfinished: int = 0
) -> None:
    """Writes into an existing folder. `unfinished` counts the rungs that Ctrl-C left out."""
    card = next((x.finding.card for x in results if x.finding.card), None)
    verdict = tally(results) if results else ""
    if unfinished:
        verdict += f" It was interrupted, and {unfinished} more did not run."
    lines = ["# Self-test of an Ascend card", "", verdict.strip(), "", "## The machine", ""]
    lines += _table(("Part", "Found"), list(_machine(cann, card)))
    lines += ["", "## The rungs", ""]
    lines += [f"Each ran {limits.runs} times, with {limits.card_seconds:g} s for each wait.", ""]
    rows = [
        (x.rung.name, x.rung.tries, str(x.finding.outcome), f"{x.seconds:.0f}", x.finding.summary)
        for x in results
    ]
    lines += _table(("Rung", "Tries", "Outcome", "Seconds", "Remark"), rows)
    for result in results:
        if result.finding.has_failed:
            lines += _failure(result, folder, cann, limits)
    text = "\n".join([*lines, ""])
    home = os.path.expanduser("~").rstrip("/")  # noqa: PTH111, as Path.home can raise
    text = re.sub(rf"(?<![\w/]){re.escape(home)}(?=/)", "~", text) if home else text
    (folder / REPORT).write_text(text, encoding="utf-8", errors="replace")


def _machine(cann: Cann, card: CardFacts | None) -> Iterator[tuple[str, str]]:
    yield "Date", datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    if card:
        yield "Chip", f"{card.chip}, with {card.cube_cores} cube cores"
        yield "Devices", str(card.devices)
    yield "CANN", str(cann.home)
    yield "CANN's version", _version_in([cann.home / name for name in _CANN_VERSIONS])
    yield "Driver's version", _version_in([_DRIVER_VERSION])
    yield "Compiler", _output_of([str(cann.compiler), "--version"])[:_MAX_VERSION]
    yield "System", platform.platform()
    yield "Python", platform.python_version()
    for name in _PACKAGES:
        yield name, next((x.version for x in metadata.distributions(name=name)), "not installed")
    yield "Digest of the backend", backend_version()[:16]
    yield from ((name, os.environ[name]) for name in _VARIABLES if name in os.environ)


def _version_in(files: Sequence[Path]) -> str:
    readable = (x for x in files if os.access(x, os.R_OK) and x.is_file())
    texts = (x.read_text(errors="replace")[:_MAX_VERSION] for x in readable)
    return next(texts, "not found")


def _output_of(command: Sequence[str], folder: Path | None = None) -> str:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TOOL_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"It cannot be run: {error}"
    return (done.stdout + done.stderr).decode(errors="replace").strip()


def _failure(result: Result, folder: Path, cann: Cann, limits: Limits) -> Iterator[str]:
    rung = result.rung
    finding = result.finding
    yield from ("", f"## {rung.name}: {finding.outcome}", "", f"It tries {rung.tries}.")
    yield from _block(
        "What was found", "\n".join([finding.summary, *finding.details, finding.advice])
    )
    options = f"--runs {limits.runs} --timeout {limits.card_seconds:g}"
    yield from _block("To run it again", f"{COMMAND} {rung.name} {options}")
    if rung.make_case and finding.card:
        try:
            case = rung.make_case(chip_of(finding.card))
            sources = export(case.code, folder / rung.name, draw_operands(case, finding.run or 1))
        except AscendError as error:
            yield from _block("Its sources could not be written", str(error))
        else:
            make = ["make", "--dry-run", "--no-print-directory", f"ASCEND_HOME_PATH={cann.home}"]
            title = (
                f"Its sources and operands are in `{rung.name}/`, beside this report. There, "
                "`make device` runs it without Python. Its library is built by"
            )
            yield from _block(title, _output_of([*make, "library"], sources))
    yield from _block("The compiler's log", result.compiler_log)
    yield from _block("The process's output", result.log)


def _block(title: str, text: str) -> Iterator[str]:
    """Quotes text by indenting it, so that nothing in it is taken for markup."""
    if text.strip():
        yield from ("", f"{title}:", "", textwrap.indent(text.strip(), "    "))


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    def line(cells: Sequence[str]) -> str:
        escaped = (re.sub(r"[|<\\]", r"\\\g<0>", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(escaped)} |"

    return [line(titles), "|---" * len(titles) + "|", *map(line, rows)]
