"""Run as a program, this is torchrun, except that the job outlives SIGUSR1 and SIGUSR2.

torchrun dies of those, and takes the store with it. Told to handle them, it kills its ranks.
"""

import signal
from contextlib import suppress

import psutil

from .._run.messages import USER_SIGNALS


def _forward(number: int, _: object) -> None:
    for rank in psutil.Process().children():
        with suppress(psutil.Error):
            rank.send_signal(number)


if __name__ == "__main__":
    for number in USER_SIGNALS:
        signal.signal(number, _forward)

    from torch.distributed.run import main

    main()
