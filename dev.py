"""Run a nox session on a machine that has only Python: `python dev.py tests` is `nox -s tests`."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
RUNNER = ROOT / ".nox" / "runner"
PYTHON = RUNNER / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
READY = RUNNER / "ready"

if __name__ == "__main__":
    if not (READY.exists() and PYTHON.exists()):
        venv.create(RUNNER, with_pip=True, clear=True)
        subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "nox>=2025.2.9"], check=True)
        READY.touch()
    arguments = ["-s", *sys.argv[1:]] if sys.argv[1:] else ["--list"]
    sys.exit(subprocess.run([PYTHON, "-m", "nox", *arguments], cwd=ROOT).returncode)
