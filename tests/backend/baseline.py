"""The Programs that the compiler is known to give, as digests of their text.

    python -m tests.backend.baseline                  compares every case
    python -m tests.backend.baseline 'random/1*'      or those that match a pattern
    python -m tests.backend.baseline --texts FOLDER   also writes each text, for diffing
    python -m tests.backend.baseline --record         accepts the Programs as they are now

Source paths and lines are left out. A jaxpr depends on the version of JAX, so the file names it.
"""

import argparse
import hashlib
import json
import os
import re
import sys
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp

import ascend_xla_backend as ascend
from tests.backend.random_kernels import RandomKernel
from tests.tiler.functions import FUNCTIONS

ROOT = Path(__file__).parents[2]
DIGESTS = ROOT / "tests/data/programs.json"


def text_of(programs):
    return re.sub(r"(?m)  # .*:\d+$", "", "".join(map(str, programs)))


def digest_of(programs):
    return hashlib.sha256(text_of(programs).encode()).hexdigest()[:16]


@cache
def recorded():
    return json.loads(DIGESTS.read_text())


def is_comparable():
    return recorded()["jax"] == jax.__version__


def assert_unchanged(name, programs):
    """For a test that compiles one of the cases anyway."""
    if is_comparable() and name in recorded()["programs"]:
        assert digest_of(programs) == recorded()["programs"][name], (
            f"The Program of {name} changed. If that is meant, run "
            "`python -m tests.backend.baseline --record`."
        )


def random_kernel(seed):
    kernel = RandomKernel(seed)
    return ascend.compile(kernel.with_pallas, kernel.table, kernel.x, target=kernel.chip)


def tiled_function(function, *shapes):
    return ascend.compile(ascend.tile(function), *(jax.ShapeDtypeStruct(x, "f4") for x in shapes))


def small_kernel(case, dtype):
    function, arguments = case(dtype, "ascend")
    return ascend.compile(function, *arguments)


def tuned_kernel(make_workload, entry):
    workload = make_workload(**entry.shape)
    function = partial(workload.function, **entry.schedule)
    return ascend.compile(function, *workload.arguments, target=entry.chip)


def cases():
    """A function that compiles each case, by name."""
    from kernel_cases import CASES

    from ascend_xla_backend.tuning.store import read_store
    from ling_jax.kernels.tuned import SHIPPED
    from ling_jax.tuning.workloads import WORKLOADS

    found = {}
    for name, case in CASES.items():
        for dtype in (jnp.float32, jnp.bfloat16):
            found[f"kernel/{name}.{dtype.__name__}"] = partial(small_kernel, case, dtype)
    for entry in read_store(SHIPPED):  # the last, and so the largest, for each kernel and chip
        compile_it = partial(tuned_kernel, WORKLOADS[entry.kernel], entry)
        found[f"tuned/{entry.kernel}.{entry.chip}"] = compile_it
    for name, case in FUNCTIONS.items():
        found[f"tiled/{name}"] = partial(tiled_function, *case)
    for seed in range(200):
        found[f"random/{seed}"] = partial(random_kernel, seed)
    return found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--texts", type=Path)
    options = parser.parse_args()
    digests = {}
    for name, compile_it in cases().items():
        if any(fnmatch(name, pattern) for pattern in options.patterns):
            programs = compile_it()
            digests[name] = digest_of(programs)
            if options.texts:
                path = options.texts / f"{name}.txt"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text_of(programs))
    known = recorded()["programs"]
    changed = [name for name, digest in digests.items() if known.get(name) != digest]
    print(f"{len(changed)} of {len(digests)} differ.", *changed[:20], sep="\n")
    if options.record:
        contents = {"jax": jax.__version__, "programs": known | digests}
        DIGESTS.write_text(json.dumps(contents, indent=0) + "\n")
    elif changed:
        sys.exit(1)


if __name__ == "__main__":
    os.environ["ASCEND_SCHEDULES"] = str(DIGESTS.with_name("no-schedules.json"))  # not the user's
    sys.path.append(str(ROOT / "scripts"))
    main()
