"""Plans Ling-3.0-flash at its longest contexts under three layouts, as a Markdown table.

python scripts/long_context_plans.py
"""

import json
from itertools import product

from ling_jax.cli.app import run_command
from ling_jax.planner.inputs import Workload, find_deployment
from ling_jax.planner.plan import Plan, make_plan
from sharding import parse_layout

MACHINES = ("a2", "a3")
LAYOUTS = (None, "dp=8,ep=8", "tp=8,cp=8,ep=8")  # None is the vendor's for the machine
SEQUENCES = ((32, 2**18), (1, 2**20))  # how many, and of what length
YARN = json.dumps({"rope_type": "yarn", "factor": 4})


def main() -> None:
    """Each cell has the A2 and then the A3. Every time is modelled."""
    print(
        "| Sequences | Layout | GiB on a rank | The most that fit | ms a token | First token, s |"
    )
    print("|---" * 6 + "|")
    for (count, context), layout in product(SEQUENCES, LAYOUTS):
        plans = [plan(machine, layout, count, context) for machine in MACHINES]
        cells = [
            f"{count} of {context:,}",
            f"`{layout}`" if layout else "The vendor's",
            *map(", ".join, zip(*map(figures, plans), strict=True)),
        ]
        print("|", " | ".join(cells), "|", flush=True)


def plan(machine: str, layout: str | None, count: int, context: int) -> Plan:
    scaling = YARN if context > 2**18 else None
    deployment = find_deployment(
        "flash", parse_layout(layout or machine, machine), rope_scaling=scaling
    )
    return make_plan(deployment, Workload(context, count, batched_tokens=8192, drafts=0))


def figures(plan: Plan) -> list[str]:
    memory = plan.memory
    return [
        f"{memory.total_bytes / 2**30:.1f}" + ("" if memory.fits else " (too much)"),
        f"{memory.max_concurrency:,}",
        f"{plan.speed.time_per_token_ms:,.1f}",
        f"{plan.speed.first_token_ms / 1000:,.0f}",
    ]


if __name__ == "__main__":
    run_command(main)
