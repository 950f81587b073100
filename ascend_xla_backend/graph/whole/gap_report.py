"""The operator-gap report: what cannot be compiled, and then what compiles but is slow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ascend_xla_backend.files import Json
from ascend_xla_backend.graph.whole.coverage import Gap
from ascend_xla_backend.timing.executable_profile import ExecutableProfile, Part

MAX_KERNELS = 10


@dataclass(frozen=True)
class GapReport:
    """The gaps in one function, and its profile if it has none."""

    name: str
    gaps: Sequence[Gap]
    profile: ExecutableProfile | None

    @property
    def furthest(self) -> list[Part]:
        """The kernels that take the most time beyond their roofline, over all their launches."""
        kernels = self.profile.by_kernel if self.profile else []
        return sorted(kernels, key=lambda x: x.roofline_us - x.time_us)[:MAX_KERNELS]

    def as_data(self) -> dict[str, Json]:
        """Returns the report as `--json` gives it."""
        gaps = [
            {
                "primitive": gap.primitive,
                "count": gap.count,
                "file": gap.source.file if gap.source else None,
                "line": gap.source.line if gap.source else None,
                "reason": gap.reason,
            }
            for gap in self.gaps
        ]
        kernels: list[Json] = [
            {
                "name": kernel.name,
                "launches": kernel.launches,
                "time_us": kernel.time_us,
                "roofline_us": kernel.roofline_us,
                "where": _where(kernel),
            }
            for kernel in self.furthest
        ]
        return {"name": self.name, "gaps": gaps, "furthest_from_roofline": kernels}

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        if not self.profile:
            yield f"{self.name} cannot be compiled, because of these:"
            yield from (f"  {gap}" for gap in self.gaps)
            return
        whole = f"{self.profile.launches:,} launches, {self.profile.time_us:,.1f} us modelled"
        yield f"{self.name} compiles whole: {whole}. Furthest from their roofline:"
        yield f"{'us':>12}{'roofline':>12}{'launches':>10}"
        for kernel in self.furthest:
            figures = f"{kernel.time_us:12,.1f}{kernel.roofline_us:12,.1f}{kernel.launches:10,}"
            yield f"{figures}  {kernel.name}  {_where(kernel)}"


def _where(kernel: Part) -> str:
    first = kernel.steps[0].step
    return f"{first.scope} {first.source or ''}".strip()
