"""Someone who wants only the CPU does not pay for the Ascend compiler."""

import subprocess
import sys

from tests.support import ROOT


def test_importing_ling_jax_loads_few_of_the_backends_modules_and_no_compiler():
    code = "import ling_jax, sys; print(*(x for x in sys.modules if x.startswith('ascend_xla')))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=ROOT, check=True)
    loaded = result.stdout.decode().split()
    assert 0 < len(loaded) <= 10
    assert not {"ascend_xla_backend.kernel", "ascend_xla_backend.hook"} & set(loaded)
