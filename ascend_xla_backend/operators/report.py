"""A package's report, in Markdown. What a user or a model wrote stands only in code blocks."""

from collections.abc import Iterator, Sequence

from ascend_xla_backend.graph.describe import describe_plan
from ascend_xla_backend.operators.job import Job, TuningResult
from ascend_xla_backend.operators.state import indented
from ascend_xla_backend.timing.profile import Profile

PICTURE = "timeline.png"
TRACE = "timeline.json"


def format_report(
    job: Job, tuning: TuningResult, profiles: Sequence[Profile], has_picture: bool
) -> str:
    """Returns the text of report.md."""
    specification = job.specification
    target = f" The target is {specification.target_us:,g} us." if specification.target_us else ""
    errors = "\n".join(f"| {case} | {error:.2g} |" for case, error in tuning.errors.items())
    remedies = (x.text for x in job.state.log if x.topic == job.precision_topic)
    picture = f"![The timeline]({PICTURE})" if has_picture else "A picture needs `ling-jax[plot]`."
    paragraphs = [
        f"# `{specification.name}`",
        f"It is modelled at **{tuning.time_us:,.1f} us** on the {job.chip.name}, against a "
        f"roofline of {tuning.roofline_us:,.1f} us.{target} It has run on the emulator, and "
        "not on a card.",
        "## What it computes",
        *_maths(job),
        _arrays(job),
        "## Accuracy",
        f"Against float64, in order and shuffled. The tolerance is {job.tolerance:g}.",
        f"| Inputs | Error |\n|---|---|\n{errors}",
        *(
            part
            for text in remedies
            for part in ("An earlier design was repaired:", indented(text))
        ),
        "## Kernels",
        indented(describe_plan(job.plan, tuning.schedule)),
        "## Timeline",
        picture,
        f"Perfetto opens [the trace]({TRACE}).",
        *(indented(str(x)) for x in profiles),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _maths(job: Job) -> Iterator[str]:
    specification = job.specification
    if specification.words:
        yield from ("The request was:", indented(specification.words))
        yield (
            "**Confirm this formula and these inputs.** A language model wrote them. The gates "
            "hold the kernels to the formula, and cannot tell whether it is what you meant."
        )
    yield indented(specification.formula or str(specification.function))
    if specification.constants:
        yield indented(
            ", ".join(f"{key}={value!r}" for key, value in specification.constants.items())
        )


def _arrays(job: Job) -> str:
    rows = ["| Array | Type | Range |", "|---|---|---|"]
    for name, x in job.specification.inputs.items():
        rows.append(f"| `{name}` | `{x.dtype}{list(x.shape)}` | {x.range[0]:g} to {x.range[1]:g} |")
    for number, x in enumerate(job.maths.closed.out_avals):
        rows.append(f"| result {number} | `{x.dtype}{list(x.shape)}` | |")
    return "\n".join(rows)
