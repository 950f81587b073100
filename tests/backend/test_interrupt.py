"""Ctrl-C ends a kernel that would never end."""

import signal
import subprocess
import sys

import pytest

# It says when a launch has begun, since a signal before that would prove nothing.
ENDLESS = """
import signal, sys, threading, time
import jax, jax.numpy as jnp
from jax.experimental import pallas as pl
import ascend_xla_backend as ascend

def kernel(out_ref):
    out_ref[...] = jnp.full((8, 8), jax.lax.while_loop(lambda i: i != 7, lambda i: i + 2, 0))

def announce():
    while not ascend.launches():
        time.sleep(0.05)
    print("running", flush=True)

signal.signal(signal.SIGINT, signal.default_int_handler)
ascend.launches()
threading.Thread(target=announce, daemon=True).start()
call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 8), jnp.int32))
with ascend.emulate():
    jax.block_until_ready((jax.jit(call) if sys.argv[1] == "jit" else call)())
"""


@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_ctrl_c_raises_keyboard_interrupt_and_the_process_exits(mode):
    command = [sys.executable, "-c", ENDLESS, mode]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "running\n"
            child.send_signal(signal.SIGINT)
            _, errors = child.communicate(timeout=120)
        finally:
            child.kill()
    assert "KeyboardInterrupt" in errors
    assert child.returncode in (-signal.SIGINT, 1)
