"""``python -m dist_world --json``, without most variables: srun mixes lines over 1,024 bytes."""

import contextlib
import io
import json
import os
import runpy
import sys

if __name__ == "__main__":
    sys.argv[1:] = ["--json"]
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_module("dist_world", run_name="__main__")
    finally:
        report = json.loads(output.getvalue())
        report["variables"] = {"SLURM_NTASKS": report["variables"].get("SLURM_NTASKS")}
        os.write(1, json.dumps(report).encode() + b"\n")
