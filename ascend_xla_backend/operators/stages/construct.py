"""Stage 4. Gate: each kernel compiles, and the checker finds no error in its Program."""

from pathlib import Path

from ascend_xla_backend.operators.accuracy import programs_of, require_safe
from ascend_xla_backend.operators.job import Job, Needs

FAILURE = "compile"


def needs(job: Job) -> Needs:
    return job.maths.fingerprint, job.chip, job.made_by("design")


def run(job: Job, folder: Path) -> str:
    lines = []
    for program in programs_of(job.plan, job.plan.default, job.types):
        remarks = "".join(f"\n  {x}" for x in require_safe(program))
        lines.append(f"The checker finds no error in {program.name}.{remarks}")
        (folder / f"{program.name}.txt").write_text(str(program), encoding="utf-8")
    return "\n".join(lines)
