"""Times speculative decoding on a model whose steps are bound by reading its weights.

python scripts/bench_drafts.py --folder /var/tmp/bench

The model is the first layers of Ling-3.0-tiny and an MTP layer, with random weights. Those draft
badly, so the drafts are computed as usual and then replaced: each is the right token with a set
chance. The speeds are of decoding alone, and the two engines take turns in each round.
"""

import time
from pathlib import Path
from random import Random
from typing import Annotated

import typer
from bench_engine import ratios

from ling_jax import LLM, SamplingParams
from ling_jax.checkpoint.synthetic import write_random_checkpoint
from ling_jax.cli.app import run_command
from ling_jax.engine.requests import Generation
from ling_jax.files import read_json_object
from ling_jax.llm.internals import internals_of

CONFIG = Path(__file__).parents[1] / "tests/data/config.tiny.json"
PROMPT = list(range(1000, 1032))
PARAMS = SamplingParams(temperature=0, max_tokens=48, ignore_eos=True)
CHANCES = (0, 0.6, 0.8, 1)


def decode(llm: LLM, right: list[int], chance: float, random: Random) -> tuple[Generation, float]:
    """Returns a finished reply and its seconds of decoding. `right` has the tokens to draft."""
    engine, builder = internals_of(llm)
    generation = builder.build(PROMPT, PARAMS)[0].generation
    engine.submit(generation)
    engine.step()
    started = time.perf_counter()
    while not generation.finish_reason:
        coming = right[len(generation.token_ids) :][: len(generation.drafts)]
        generation.drafts = [x if random.random() < chance else x ^ 1 for x in coming]
        engine.step()
    return generation, time.perf_counter() - started


def bench(
    folder: Annotated[Path, typer.Option(help="Where the weights are written, and then reused.")],
    layers: Annotated[int, typer.Option(min=2, max=24, help="Of tiny's 24.")] = 8,
    quantize: str | None = None,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """Print the speed with drafts over the speed without, and the tokens that a step yields."""
    checkpoint = folder / f"tiny-{layers}-mtp"
    if not checkpoint.exists():
        changes = {"num_hidden_layers": layers, "num_nextn_predict_layers": 1}
        write_random_checkpoint({**read_json_object(CONFIG), **changes}, checkpoint, 0)

    def load(drafts: int) -> LLM:
        return LLM(checkpoint, quantize=quantize, max_num_seqs=1, max_model_len=128, drafts=drafts)

    random = Random(0)
    plain = load(0)
    decode(plain, [], 0, random)  # compiles
    print("| Drafts | Chance | Tokens a step | Speed-up |\n|---|---|---|---|")
    for drafts in (1, 2, 3):
        llm = load(drafts)
        right = PROMPT + llm.generate([PROMPT], PARAMS)[0].token_ids
        for chance in CHANCES:
            without, with_drafts, accepted = [], [], 0
            for _ in range(rounds):
                without.append(decode(plain, [], 0, random)[1])
                generation, seconds = decode(llm, right, chance, random)
                with_drafts.append(seconds)
                accepted += generation.accepted_tokens
            tokens = rounds * (PARAMS.max_tokens - 1)
            speed_up = ratios(without, with_drafts)
            print(f"| {drafts} | {chance:.0%} | {tokens / (tokens - accepted):.2f} | {speed_up} |")
        del llm


if __name__ == "__main__":
    run_command(bench)
