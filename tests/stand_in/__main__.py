"""Runs a command with the stand-in as its CANN: `python -m tests.stand_in COMMAND...`."""

import os
import subprocess
import sys
from pathlib import Path

from tests.stand_in import StandIn
from tests.stand_in.installation import install

home = install(Path(os.environ["ACL_INCLUDE"]), Path(".pytest_cache/d/stand_in").resolve())
with StandIn(home) as stand_in:
    status = subprocess.run(sys.argv[1:], env=stand_in.environment).returncode
    misuses = stand_in.take_misuses()
sys.exit("\n".join(misuses) or status)
