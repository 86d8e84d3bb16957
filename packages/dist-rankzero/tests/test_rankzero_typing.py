"""What mypy sees through the decorators."""

import subprocess
import sys

import pytest

# Under --strict an ignore that is not needed is an error, so each one asserts a rejection.
DOWNSTREAM = """
from collections.abc import AsyncGenerator, Generator
from typing_extensions import assert_type
import dist_rankzero as rz
import dist_world
from dist_rankzero import compat

@rz.rank_zero_only
def save(path: str, *, keep: int = 1) -> int: return keep
@rz.rank_zero_only(default="")
def count(path: str) -> int: return 0
@rz.on_rank(1, 2, default=0)
async def fetch(path: str) -> int: return 0
@rz.rank_non_zero_only
async def poll() -> int: return 0
@rz.not_on_rank(1)
def lines() -> Generator[str, None, None]: yield ""
@rz.local_rank_zero_only
async def chunks() -> AsyncGenerator[bytes, None]: yield b""
@rz.rank_zero_broadcast
def name(prefix: str) -> str: return prefix
@dist_world.standalone()
def alone(x: float) -> float: return x
@compat.rank_zero_only
def old(x: float) -> float: return x

class Model:
    @rz.rank_zero_only
    def log(self, step: int) -> bytes: return b""

async def main() -> None:
    assert_type(save("a", keep=2), int | None)
    assert_type(count("a"), int | str)
    assert_type(await fetch("a"), int)
    assert_type(await poll(), int | None)
    assert_type(next(lines()), str)
    assert_type(await anext(chunks()), bytes)
    assert_type(name("a"), str)
    assert_type(alone(1.0), float)
    assert_type(old(1.0), float | None)
    assert_type(Model().log(step=1), bytes | None)
    assert_type(next(dist_world.shard([b""])), bytes)
    assert_type(dist_world.get_world_info().local_rank, int | None)
    compat.rank_zero_only.rank = 1
    save(1)  # type: ignore[arg-type]
    save("a", kep=2)  # type: ignore[call-arg]
    await fetch()  # type: ignore[call-arg]
    name(1)  # type: ignore[arg-type]
    Model().log("a")  # type: ignore[arg-type]
    rz.rank_zero_frist()  # type: ignore[attr-defined]
"""


@pytest.mark.slow
def test_signatures_survive(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "downstream.py").write_text(DOWNSTREAM)
    command = [sys.executable, "-m", "mypy", "--strict", "downstream.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=110)
    assert result.returncode == 0, result.stdout + result.stderr
