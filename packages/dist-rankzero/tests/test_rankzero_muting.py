"""mute_other_ranks: what it drops, what it leaves, and how it ends."""

import builtins
import contextlib
import copy
import io
import itertools
import logging
import os
import subprocess
import sys

import pytest

import dist_world
from dist_rankzero import mute_other_ranks


@pytest.fixture(autouse=True)
def _second_of_three(launched):
    launched(RANK=1, WORLD_SIZE=3)


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize(("keep", "kept"), [((0,), {0}), ([1, 2], {1, 2}), (2, {2}), ((), set())])
def test_only_the_stdout_of_other_ranks_is_dropped(capsys, launched, rank, keep, kept):
    launched(RANK=rank)
    before = sys.stdout, sys.stderr, builtins.print
    with mute_other_ranks(keep):
        assert (sys.stderr, builtins.print) == before[1:]
        print("a", end="", flush=True)
        assert sys.stdout.write("bé") == 2
        sys.stdout.writelines(iter("cd"))
        assert sys.stdout.buffer.write(b"ef") == 2
        sys.stdout.buffer.writelines([b"g", bytearray(b"h")])
        print("error", file=sys.stderr)
        for stream, wrong in [(sys.stdout, b""), (sys.stdout.buffer, "")]:
            with pytest.raises(TypeError):
                stream.write(wrong)
    assert sys.stdout is before[0]
    print("!")
    assert capsys.readouterr() == ("abécdefgh!\n" if rank in kept else "!\n", "error\n")


def test_each_write_asks_for_the_rank(capsys, launched):
    launched(RANK="")
    with mute_other_ranks():
        print("unknown")
        launched(RANK=1)
        print("dropped")
        with dist_world.standalone():
            print("alone")
        launched(RANK=0)
        print("zero")
    assert capsys.readouterr().out.split() == ["unknown", "alone", "zero"]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_calls_end_in_any_order(capsys, order):
    original = sys.stdout
    mutes = [mute_other_ranks(keep) for keep in [(0,), (0, 1), (0,)]]
    for done, index in enumerate(order, 1):
        mutes[index].close()
        mutes[index].close()
        print("x")
        assert bool(capsys.readouterr().out) == ({0, 2} <= set(order[:done]))
    assert sys.stdout is original


def test_many_calls_do_not_stack_up(capsys):
    with contextlib.ExitStack() as mutes:
        for _ in range(2000):
            mutes.enter_context(mute_other_ranks([1]))
        print("shown")
    assert capsys.readouterr().out == "shown\n"


def test_an_exception_ends_the_block():
    original = sys.stdout
    with pytest.raises(KeyError), mute_other_ranks():
        raise KeyError
    assert sys.stdout is original


def test_redirections_are_left_alone(capsys):
    mute = mute_other_ranks()
    with contextlib.redirect_stdout(io.StringIO()) as captured:
        print("captured")
        with mute_other_ranks():
            print("dropped")
            assert not hasattr(sys.stdout, "buffer")
        mute.close()
        assert sys.stdout is captured
    print("shown")
    assert (captured.getvalue(), capsys.readouterr().out) == ("captured\n", "shown\n")


def test_no_stdout():
    with contextlib.redirect_stdout(None), mute_other_ranks():
        print("nowhere")
        assert sys.stdout is None


def test_it_passes_for_the_stream():
    controller, terminal = os.openpty()
    with open(controller, "rb"), open(terminal, "w", encoding="latin-1") as stream:
        with contextlib.redirect_stdout(stream), mute_other_ranks():
            assert (sys.stdout.isatty(), sys.stdout.fileno()) == (True, terminal)
            assert copy.copy(sys.stdout).encoding == "latin-1"
            sys.stdout.reconfigure(encoding="utf-8")
            with sys.stdout as entered:
                assert entered is sys.stdout
            assert stream.closed
        assert stream.encoding == "utf-8"


def test_a_new_text_layer_over_the_buffer_is_muted(capsys):
    with mute_other_ranks():
        text = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")
        print("dropped", file=text, flush=True)
    print("shown", file=text, flush=True)
    text.detach()
    assert capsys.readouterr().out == "shown\n"


def test_a_handler_is_muted_if_it_is_made_after_the_call(capsys):
    earlier = logging.StreamHandler(sys.stdout)
    with mute_other_ranks():
        later = logging.StreamHandler(sys.stdout)
        earlier.handle(logging.makeLogRecord({"msg": "earlier"}))
        later.handle(logging.makeLogRecord({"msg": "dropped"}))
    later.handle(logging.makeLogRecord({"msg": "afterwards"}))
    assert capsys.readouterr().out.split() == ["earlier", "afterwards"]


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_tqdm(capsys, launched, monkeypatch, rank):
    tqdm = pytest.importorskip("tqdm").tqdm
    monkeypatch.setattr(tqdm, "monitor_interval", 0)  # or its thread outlives the test
    launched(RANK=rank)
    with mute_other_ranks():
        assert list(tqdm(range(3), file=sys.stdout)) == [0, 1, 2]
        tqdm.write("note")
    out = capsys.readouterr().out
    assert out == "" if rank else "3/3" in out and "note" in out


@pytest.mark.parametrize("keep", ["0", None, [0.0], True, [[0]], print, [-1]])
def test_a_bad_keep_mutes_nothing(keep):
    original = sys.stdout
    error, fix = (ValueError, "start at 0") if keep == [-1] else (TypeError, r"keep=\(0, 2\)")
    with pytest.raises(error, match=fix):
        mute_other_ranks(keep)
    assert sys.stdout is original


@pytest.mark.parametrize(("rank", "out"), [(0, "before\nafter\nlast\n"), (1, "before\n")])
def test_a_plain_call_lasts_until_the_exit(launched, rank, out):
    launched(RANK=rank)
    code = (
        "import atexit, dist_rankzero; atexit.register(print, 'last'); print('before');"
        "dist_rankzero.mute_other_ranks(); print('after')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, out, "")


@pytest.mark.ranks(3)
def test_a_live_group_gives_the_rank():
    import torch.distributed as dist

    with contextlib.redirect_stdout(io.StringIO()) as out, mute_other_ranks(keep=(0, 2)):
        print(dist.get_rank())
    assert out.getvalue() == ["0\n", "", "2\n"][dist.get_rank()]
