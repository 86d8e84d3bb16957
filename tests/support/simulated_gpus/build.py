"""`python build.py LIBRARY` compiles the simulator against this Python's torch, if it is stale."""

import importlib.util
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent / "native"


def build(library):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if (torch / "lib/libtorch_cuda.so").exists():
        sys.exit("The simulator needs torch's CPU build. Run `nox -s tests-cuda-simulated`.")
    inputs = [*SOURCES.iterdir(), torch / "version.py"]
    if library.exists() and library.stat().st_mtime > max(p.stat().st_mtime for p in inputs):
        return
    library.parent.mkdir(parents=True, exist_ok=True)
    command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-Wall", "-Werror"]
    command += ["-isystem", torch / "include", SOURCES / "library.cpp", "-o", library]
    command += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
