from pathlib import Path

from ascend_xla_backend.operators.state import STAGES

HEAD = "import jax\nimport jax.numpy as jnp\n\ndef f(x):\n"


def write_request(*body, more='cases = ["random"]', shape=(2, 4), dtype="f32", span=(-4, 4)):
    """The function's first line is line 5 of maths.py."""
    Path("maths.py").write_text(HEAD + "".join(f"    {line}\n" for line in body))
    Path("request.toml").write_text(
        f'function = "maths.py:f"\n{more}\n[inputs]\n'
        f'x = {{ shape = {list(shape)}, dtype = "{dtype}", range = {list(span)} }}\n'
    )


def assert_stopped(outcome, stage, kind):
    place = STAGES.index(stage)
    assert (outcome.error["stage"], outcome.error["kind"]) == (stage, kind), outcome.error
    assert [*outcome.stages.values()] == ["passed"] * place + ["failed"] + ["pending"] * (6 - place)
    assert outcome.state["error"] == outcome.error and outcome.error["fix"]
    assert not any(Path("out", name).exists() for name in STAGES[place:])
