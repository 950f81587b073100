"""Models the linear attentions' prefill, under the schedules that a model would get.

Each time is that of a whole Executable, from token-major inputs to outputs, with L2 cold.
"""

import re
from functools import partial

import jax

import ascend_xla_backend as ascend
from ascend_xla_backend.validation.rows import read_rows
from ling_jax.kernels.delta_rule.batch import recur_batch
from ling_jax.tuning.linear_attention import LOWER_BOUND, WORKLOADS

TOKENS = 4096
CASES = (("910B3", 4), ("910B3", 16), ("910_9362", 4), ("910_9362", 32), ("910_9382", 16))


def modelled_us(kernel: str, chip: str, sequences: int = 1, **shape: int | str) -> float:
    one = WORKLOADS[kernel](**shape).arguments
    inputs, state = jax.tree.map(lambda x: x.update(shape=(sequences, *x.shape[1:])), one)
    lower_bound = LOWER_BOUND if kernel == "kda" else None
    options = {"lengths": None, "lower_bound": lower_bound, "backend": "ascend", "schedule": None}
    step = ascend.jit(partial(recur_batch, **options), target=chip, donate_argnums=1)
    return ascend.profile(step.compile(inputs, state)).time_us


def compare_rules() -> None:
    print("| Chip | Heads | KDA, bounded | KDA, any gate | Ratio | Gated delta rule | Lightning |")
    print("|---|---|---|---|---|---|---|")
    for chip, heads in CASES:
        bounded, unbounded, gdn, lightning = (
            modelled_us(kernel, chip, tokens=TOKENS, heads=heads)
            for kernel in ("kda", "kda_unbounded", "gdn", "lightning")
        )
        kda = f"{bounded:,.0f} | {unbounded:,.0f} | {unbounded / bounded:.2f}"
        print(f"| {chip} | {heads} | {kda} | {gdn:,.0f} | {lightning:,.0f} |", flush=True)


def compare_with_pto() -> None:
    print("| Shape | Type | Ours, modelled | By hand in PTO, measured | Ratio |")
    print("|---|---|---|---|---|")
    for row in read_rows():
        if row.kernel != "gdn_pto_mega" or not row.time_us:
            continue
        size = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", row.shape)}
        shape = {"tokens": size["T"], "heads": size["Hv"], "group": size["Hv"] // size["Hk"]}
        for dtype in ("bfloat16", "float16"):
            time = modelled_us("gdn", "910B2", size["seqs"], dtype=dtype, **shape)
            times = f"{time:,.0f} | {row.time_us:,.0f} ({row.id}) | {time / row.time_us:.2f}"
            print(f"| {row.shape} | {dtype} | {times} |", flush=True)


if __name__ == "__main__":
    compare_rules()
    print()
    compare_with_pto()
