"""Giving the caller's handlers the log records for which a rank has no handler of its own.

The rank gets no handler for this. With one, ``logging.basicConfig`` would do nothing there, and nor
would any set-up that first asks ``hasHandlers``.
"""

import functools
import logging
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .._run import rank
from .._run.messages import Logged
from . import pickling


@dataclass(frozen=True)
class Setup:
    """What a rank must know of the caller's loggers, by name."""

    levels: dict[str, int]
    disabled: int  # as by logging.disable
    # For each logger that has handlers, pickles of their filters by id. A filter may ask which rank
    # it is on, so it runs in the rank if it can get there.
    filters: dict[str, dict[int, bytes]]


def _lineage(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger:
        yield logger
        logger = logger.parent if logger.propagate else None


def _handlers(*loggers: logging.Logger) -> list[logging.Handler]:
    return [h for each in loggers for h in each.handlers if not isinstance(h, logging.NullHandler)]


def _passes(test: Any, record: logging.LogRecord) -> bool:
    return bool(getattr(test, "filter", test)(record))


class Receiver:
    """The caller's side. Calling it with a rank's record hands that to the handlers."""

    def __init__(self) -> None:
        self.setup = Setup({}, logging.root.manager.disable, {})
        self._sent: list[object] = []  # so that their ids stay theirs
        for logger in (logging.root, *logging.root.manager.loggerDict.copy().values()):
            if not isinstance(logger, logging.Logger):
                continue
            # One of a library's own class is for that library to make.
            if logger.level and type(logger) in (logging.Logger, logging.RootLogger):
                self.setup.levels[logger.name] = logger.level
            for handler in _handlers(logger):
                pickles = self.setup.filters.setdefault(logger.name, {})
                for test in handler.filters:
                    self._sent.append(test)
                    with suppress(Exception):
                        pickles[id(test)] = pickling.pack(test).data
        # Even a level of 0, which is not the root's default.
        self.setup.levels[logging.root.name] = logging.root.level

    def __call__(self, data: bytes) -> None:
        fields, extras, verdicts = pickle.loads(data)
        for name, extra in extras.items():
            with suppress(Exception):  # its text stands in for it
                fields[name] = pickling.unpack_reply(extra, ())
        record = logging.makeLogRecord(fields)
        logger = logging.getLogger(record.name)
        if logger.disabled:
            return
        for handler in _handlers(*_lineage(logger)) or filter(None, [logging.lastResort]):
            if record.levelno < handler.level:
                continue
            if not handler.filters:
                handler.handle(record)
            elif all(
                verdicts[id(test)] if id(test) in verdicts else _passes(test, record)
                for test in handler.filters
            ):
                handler.acquire()
                try:
                    handler.emit(record)
                finally:
                    handler.release()


def send_to_caller(setup: Setup) -> None:
    """The rank's side."""
    pid, call_handlers, basic_config = os.getpid(), logging.Logger.callHandlers, logging.basicConfig
    logging.disable(setup.disabled)
    for name, level in setup.levels.items():
        if (logger := logging.getLogger(name)) is logging.root or not logger.level:
            logger.setLevel(level)

    def call_or_send(self: logging.Logger, record: logging.LogRecord) -> None:
        loggers = list(_lineage(self))
        # A forked process, such as a DataLoader's worker, has no channel.
        is_unheard = os.getpid() == pid and not _handlers(*loggers)
        names = _names_up_to(self.name, loggers[-1].name) if is_unheard else ()
        if not (theirs := [setup.filters[name] for name in names if name in setup.filters]):
            call_handlers(self, record)
            return
        try:
            _send(record, {key: data for pickles in theirs for key, data in pickles.items()})
        except Exception:
            logging.Handler().handleError(record)

    @functools.wraps(basic_config)
    def configure(**options: Any) -> None:
        # logging.info() and its like call this by themselves when the root has no handler.
        if os.getpid() != pid or sys._getframe(1).f_globals is not vars(logging):
            basic_config(**options)

    logging.Logger.callHandlers = call_or_send  # type: ignore[method-assign]
    if logging.root.name in setup.filters:
        logging.basicConfig = configure


def _names_up_to(name: str, last: str) -> Iterator[str]:
    """A logger's name and its ancestors', since the rank may not have made the caller's loggers."""
    while name != last:
        yield name
        name = name.rpartition(".")[0] or last
    yield last


@functools.cache
def _load_filter(data: bytes) -> object:
    with suppress(Exception):
        return pickling.unpack(data)[0]
    return None


def _send(record: logging.LogRecord, filters: dict[int, bytes]) -> None:
    loaded = {key: _load_filter(data) for key, data in filters.items()}
    verdicts = {key: _passes(test, record) for key, test in loaded.items() if test is not None}
    fields = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None}
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    extras = {}
    for name, value in fields.items():
        if type(value) not in (str, int, float, bool, type(None)):
            fields[name] = str(value)
            with suppress(Exception):
                extras[name] = pickling.pack_reply(value, ())
    rank.supervisor.send(Logged(pickle.dumps((fields, extras, verdicts))))
