"""Plans dense and sparse attention against the context's length, with and without cp, and plots it.

python scripts/long_context_experiment.py --out long
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path
from typing import Annotated, Any, cast

import jax.numpy as jnp
import numpy as np
import typer
from jax import ShapeDtypeStruct as Shaped

import ascend_xla_backend as ascend
from ascend_xla_backend.plotting import new_figure, plain_label
from ling_jax import LingError
from ling_jax.cli.app import run_command
from ling_jax.cli.display import note
from ling_jax.engine.limits import pages_for
from ling_jax.files import new_folder, write_json
from ling_jax.kernels.attention.api import attend
from ling_jax.kernels.sparse.api import attend_gathered, index_scores, top_k
from ling_jax.models.ling3.config import LingConfig
from ling_jax.modules.cache import PAGE_SIZE
from ling_jax.planner.inputs import Deployment, Workload, check_inputs, find_deployment
from ling_jax.planner.memory import fit_memory
from ling_jax.planner.plan import model_speed
from ling_jax.planner.report import JSON_FORMAT, format_bytes, table
from ling_jax.tuning.workload import equal_rows
from sharding import parse_layout

MODEL = Path(__file__).parent.parent / "examples" / "flash-sparse.json"
PANELS = {
    "cache_bytes": "caches on a rank (bytes)",
    "exchanged_bytes": "collectives of a decode step (bytes)",
    "token_ms": "modelled time per token (ms)",
    "first_token_ms": "modelled first token (ms)",
}


@dataclass(frozen=True)
class Point:
    machine: str
    attention: str
    cp: int
    context: int
    cache_bytes: int
    total_bytes: int
    fits: bool
    exchanged_bytes: int  # the sum of one rank's larger buffers
    token_ms: float
    first_token_ms: float


def main(
    model: Annotated[str, typer.Option(help="A config with a dsa_config.")] = str(MODEL),
    machine: Annotated[list[str] | None, typer.Option(help="Repeatable; else a2 and a3.")] = None,
    context: Annotated[list[int] | None, typer.Option(help="Repeatable; else 16K to 1M.")] = None,
    concurrency: Annotated[int, typer.Option(help="Sequences that decode together.")] = 1,
    out: Annotated[Path | None, typer.Option(help="A new folder for the plot and JSON.")] = None,
) -> None:
    """Under the vendor's layout, and the same with cp=8. Dense is the model without its indexer."""
    contexts = sorted(set(context or (2**14, 2**16, 2**18, 2**20)))
    bases = {x: find_deployment(model, parse_layout(x)) for x in machine or ("a2", "a3")}
    workloads = [Workload(x, concurrency, batched_tokens=8192, drafts=0) for x in contexts]
    for base, workload in product(bases.values(), workloads):
        check_inputs(base, workload)
        if not (isinstance(base.config, LingConfig) and base.config.dsa):
            raise LingError(f"{model} has no `dsa_config`. Add one, as in {MODEL}.")
    if out and not find_spec("matplotlib"):
        raise LingError('The plot needs matplotlib. Run: pip install "ling-jax[plot]"')

    with new_folder(out) if out else nullcontext() as folder:
        kernels = {name: kernel_times(base, contexts[-1]) for name, base in bases.items()}
        points = [x for name, base in bases.items() for x in plan_points(name, base, workloads)]
        if folder:
            data = {"format": JSON_FORMAT, "kernels": kernels, "points": list(map(asdict, points))}
            write_json(folder / "long_context.json", data)
            plot(points, folder / "long_context.png")
    print(f"Every time is modelled. Concurrency {concurrency}.", *point_table(points), sep="\n")
    print(f"\nOne layer's kernels, for one token at {contexts[-1]:,}, without cp:")
    rows = [["machine", "kernel", "modelled us", "roofline us"]]
    rows += (
        [x, name, *(f"{us:,.1f}" for us in times)]
        for x in kernels
        for name, times in kernels[x].items()
    )
    print(*table(rows, "<<>>"), sep="\n")


def _ling(deployment: Deployment) -> LingConfig:
    return cast(LingConfig, deployment.config)


def plan_points(machine: str, base: Deployment, workloads: Sequence[Workload]) -> Iterator[Point]:
    for attention, cp in product(("dense", "sparse"), (1, base.layout.tp)):
        note(f"Planning {machine}, {attention}, cp={cp}")
        config = base.config if attention == "sparse" else replace(_ling(base), dsa=None)
        deployment = replace(base, config=config, layout=replace(base.layout, cp=cp))
        for workload in workloads:
            fit = fit_memory(deployment, workload)
            speed, held = model_speed(deployment, workload), fit.rank_bytes
            caches = (
                held.latent_cache + held.index_cache + held.kda_state + held.convolution_history
            )
            exchanged = sum(x.count * x.balanced_bytes for x in speed.decode_step.collectives)
            yield Point(
                machine, attention, cp, workload.context, caches, fit.total_bytes, fit.fits,
                exchanged, speed.time_per_token_ms, speed.first_token_ms,
            )  # fmt: skip


def kernel_times(deployment: Deployment, context: int) -> dict[str, tuple[float, float]]:
    """Each with its roofline: the time to read its cache once, at HBM's nominal rate."""
    config, chip = _ling(deployment), deployment.chip
    dsa = config.dsa
    assert dsa
    rank, pool, pages = config.kv_lora_rank, dsa.index_kpool, pages_for(context, deployment.layout)
    width, heads = (
        rank + config.qk_rope_head_dim,
        config.num_attention_heads // deployment.layout.tp,
    )
    keys, k = context // pool, min(context, dsa.index_topk) // pool
    rows, page_table = equal_rows(1, 1, context - 1), np.arange(pages, dtype=np.int32)[None]
    counts, chosen = np.array([[keys], [k * pool]], np.int32)
    starts = (
        np.random.default_rng(0).integers(keys, size=(1, k + (pool > 1)), dtype=np.int32) * pool
    )
    latents = Shaped((1, heads, width), jnp.bfloat16), Shaped((pages, PAGE_SIZE, width), jnp.uint16)
    index = (
        Shaped((1, dsa.index_n_heads, dsa.index_head_dim), jnp.bfloat16),
        Shaped((1, dsa.index_n_heads), jnp.float32),
        Shaped((pages, PAGE_SIZE // pool, dsa.index_head_dim), jnp.uint16),
    )

    def time(
        function: Any, shapes: Sequence[Any], given: Sequence[Any], read: int
    ) -> tuple[float, float]:
        programs = ascend.compile(lambda *x: function(*x, *given, "ascend"), *shapes, target=chip)
        return sum(
            ascend.profile(x).time_us for x in programs
        ), read / chip.speeds.hbm_gb_per_s / 1e3

    sparse = {
        "scores": time(
            index_scores, index, (rows, page_table, counts), 2 * keys * dsa.index_head_dim
        ),
        "top-k": time(top_k, [Shaped((1, keys), jnp.float32)], (counts, k), 4 * keys),
        "gathered": time(
            attend_gathered, latents, (starts, chosen, pool, rank, 1.0), 2 * k * pool * width
        ),
    }
    total, least = np.sum(list(sparse.values()), axis=0).tolist()
    dense = time(attend, latents, (rows, page_table, rank, 1.0), 2 * context * width)
    return {"dense": dense, "sparse": (total, least)} | {
        f"sparse: {x}": us for x, us in sparse.items()
    }


def point_table(points: Sequence[Point]) -> Iterator[str]:
    rows = ["machine attention cp context caches memory exchanged ms/token first".split()]
    for x in points:
        memory = format_bytes(x.total_bytes) + ("" if x.fits else " (too much)")
        sizes = (
            f"{x.context:,}",
            format_bytes(x.cache_bytes),
            memory,
            format_bytes(x.exchanged_bytes),
        )
        times = f"{x.token_ms:,.1f}", f"{x.first_token_ms / 1000:,.1f} s"
        rows.append([x.machine, x.attention, str(x.cp), *sizes, *times])
    return table(rows, "<<" + ">" * 7)


def plot(points: Sequence[Point], path: Path) -> None:
    machines = list(dict.fromkeys(x.machine for x in points))
    with new_figure(path, (13, 3 * len(machines))) as figure:
        grid = figure.subplots(len(machines), len(PANELS), squeeze=False, sharey="col")
        for (machine, attention, cp), group in groupby(
            points, lambda x: (x.machine, x.attention, x.cp)
        ):
            line = list(group)
            style = f"C{int(attention == 'sparse')}{'--s' if cp > 1 else '-o'}"
            for axes, (field, label) in zip(
                grid[machines.index(machine)], PANELS.items(), strict=True
            ):
                values = [getattr(x, field) for x in line]
                axes.plot(
                    [x.context for x in line],
                    values,
                    style,
                    markersize=4,
                    label=f"{attention}, cp={cp}",
                )
                axes.set_xscale("log", base=2)
                is_wide = field in ("cache_bytes", "first_token_ms")
                axes.set(xlabel="context (tokens)", yscale="log" if is_wide else "linear")
                axes.set_title(f"{plain_label(machine)}: {label}")
        grid[0, 0].legend()


if __name__ == "__main__":
    run_command(main)
