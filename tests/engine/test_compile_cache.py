import os
import subprocess
import sys

from ling_jax.engine.compile_cache import drop_damaged_entries

COMPILE = """
import jax
from ling_jax.engine.compile_cache import use_compile_cache

use_compile_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(jax.numpy.sin)(1.0), jax.jit(jax.numpy.cos)(1.0)
"""


def test_an_entry_that_was_cut_short_is_dropped_and_whole_ones_stay(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", COMPILE], env=environment, check=True)
    folder = tmp_path / "ling-jax"
    cut, whole = folder.glob("*-cache")
    drop_damaged_entries(folder)
    cut.write_bytes(cut.read_bytes()[:-20])
    drop_damaged_entries(folder)
    assert list(folder.glob("*-cache")) == [whole]
