"""What a rank logs reaches the caller's handlers, unless the rank has its own."""

import io
import logging
import threading

import pytest
import torch.distributed as dist

import dist_rankzero
from dist_launch import spawn


@pytest.fixture
def handler(caplog):
    caplog.set_level(logging.INFO)
    handler = logging.StreamHandler(io.StringIO())
    logging.root.addHandler(handler)
    yield handler
    logging.root.removeHandler(handler)


def lines(handler):
    return sorted(handler.stream.getvalue().splitlines())


def test_records_arrive_once_and_by_the_callers_levels(handler, caplog, capfd):
    caplog.set_level(logging.ERROR, "noisy")
    caplog.set_level(logging.INFO)

    def body():
        rank = dist.get_rank()
        logging.info("root %d", rank)
        logging.getLogger("library").addHandler(logging.NullHandler())
        logging.getLogger("library.part").warning("library %d", rank)
        logging.getLogger("muted").propagate = False
        logging.getLogger("muted.part").info("stays here")
        logging.getLogger("train").debug("too low")
        logging.getLogger("noisy.part").warning("too low")

    spawn(body, nprocs=3)
    assert lines(handler) == [f"{name} {rank}" for name in ("library", "root") for rank in range(3)]
    assert capfd.readouterr().err == ""


def test_a_record_keeps_its_place_its_exception_and_its_extras(handler, caplog):
    def body():
        try:
            {}["absent"]
        except KeyError:
            extra = {"shape": (2, 3), "lock": threading.Lock()}
            logging.getLogger("train").exception("%s", threading.Lock(), extra=extra)
        logging.getLogger("train").info("%d", "not a number")  # logging reports it, and goes on

    spawn(body, nprocs=1)
    (record,) = caplog.records
    assert (record.name, record.funcName, record.shape) == ("train", "body", (2, 3))
    assert "unlocked" in record.lock
    assert "KeyError: 'absent'" in lines(handler)


def test_a_handlers_filter_sees_the_rank_that_logged(handler):
    lock = threading.Lock()
    handler.addFilter(dist_rankzero.RankFilter([1]))
    handler.addFilter(lambda record: not lock.locked() and "secret" not in record.msg)
    handler.setFormatter(logging.Formatter("%(rank)s %(message)s"))
    spawn(lambda: [logging.info(text) for text in ("step", "secret")], nprocs=3)
    assert lines(handler) == ["1 step"]


def test_a_rank_that_sets_up_logging_keeps_its_records(handler, tmp_path):
    def body():
        assert not logging.getLogger().hasHandlers()
        logging.info("before")
        logging.basicConfig(filename=tmp_path / "log", format="%(message)s")
        logging.info("after")

    spawn(body, nprocs=1)
    assert (lines(handler), (tmp_path / "log").read_text()) == (["before"], "after\n")
