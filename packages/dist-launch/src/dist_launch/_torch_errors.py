"""What an error of torch's means. Most are plain RuntimeErrors, so only this module reads text.

The text counts only if the error came out of a backend or a store. A download's may say the same.
"""

import dis
import re
import sys

from dist_world import DistributedError

_LOST_PEER = re.compile(
    r"Connection (closed|reset)|Broken pipe|Socket closed|Failed to recv|remote process exited"
    r"|ncclRemoteError|(eof|Connection refused) \(this error originated|pipe closed",
    re.IGNORECASE,
)
_BACKEND = re.compile(r"gloo|[nxh]ccl|tensorpipe|^Operation timed out!", re.IGNORECASE)


def is_torch_timeout(error: BaseException) -> bool:
    """For an error that a call of torch.distributed has raised. Its C++ stack does not count."""
    found = re.search(r"\btimed? ?out\b", str(error).partition("\n")[0], re.IGNORECASE)
    return bool(found) and not isinstance(error, DistributedError)


def is_lost_peer(error: BaseException) -> bool:
    return _is_between_ranks(error) and bool(_LOST_PEER.search(str(error)))


def is_peer_timeout(error: BaseException) -> bool:
    return _is_between_ranks(error) and is_torch_timeout(error)


def _is_between_ranks(error: BaseException) -> bool:
    dist, last = sys.modules.get("torch.distributed"), error.__traceback__
    if dist is None or last is None or not isinstance(error, RuntimeError):
        return False
    if isinstance(error, getattr(dist, "DistError", ())):
        return True
    while last.tb_next:
        last = last.tb_next
    if str(last.tb_frame.f_globals.get("__name__")).startswith(f"{dist.__name__}."):
        return True
    # Else native code has raised it, as in `work.wait()` or in backward, or it is not torch's.
    is_raised_here = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return not is_raised_here and bool(_BACKEND.search(str(error)))
