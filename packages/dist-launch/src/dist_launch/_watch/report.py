"""The text of a hang report, from what each rank has said about itself."""

from collections.abc import Iterable, Mapping

from .position import Answer, History, Record

_MOST_GROUPS, _MOST_RUNS, _WIDTH = 3, 6, 120

_FOR_A_WORKER = "(waiting for a DataLoader worker; with num_workers=0, the report shows its stack)"


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks in few characters, such as `ranks 0, 2-7`."""
    members = set(ranks)
    firsts = sorted(rank for rank in members if rank - 1 not in members)
    lasts = sorted(rank for rank in members if rank + 1 not in members)
    runs = [f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)]
    if len(runs) > _MOST_RUNS:
        runs[_MOST_RUNS:] = [f"... ({len(members)} in all)"]
    return f"rank{'s' * (len(members) != 1)} {', '.join(runs)}"


def waiting(answers: Mapping[int, Answer]) -> set[int]:
    """On an accelerator, a rank goes on past its collective, and stops wherever it next reads."""
    least: dict[str, int] = {}
    for answer in answers.values():
        for group, count in answer.issued.items():
            least[group] = min(count, least.get(group, count))
    return {
        rank
        for rank, answer in answers.items()
        if answer.waits or any(count > least[group] for group, count in answer.issued.items())
    }


def text(answers: Mapping[int, Answer], size: int) -> str:
    waiters = waiting(answers)
    needed = {rank for waiter in waiters for rank in _awaited(answers[waiter], size)}
    absent, silent = (needed & answers.keys()) - waiters, needed - answers.keys()
    seconds = max(answers[rank].waited for rank in waiters)
    differing = _first_difference({rank: answer.history for rank, answer in answers.items()})
    if absent or silent:
        title = f"waited {seconds:.0f} s for {name_ranks(absent | silent)}"
        fix = "Find out why those ranks do not reach the call."
    elif not differing and all(_is_joined(answers[rank], answers) for rank in waiters):
        title = f"been in one call for {seconds:.0f} s"
        fix = "Check that they pass the same arguments, such as src, and that the network works."
    elif differing or len({_state(answers[rank]) for rank in waiters}) > 1:
        title = f"waited {seconds:.0f} s for one another, in different calls"
        fix = "Make every rank run the same collectives in the same order."
    else:
        title = f"waited {seconds:.0f} s at the same line"
        fix = "Check that they are at the same step, and name the same group or one another."
    lines = [f"dist-launch: {name_ranks(waiters)} {_have(waiters)} {title}. The job goes on."]
    if silent:
        lines += ["", f"No answer from {name_ranks(silent)}: stopped, holding the GIL, or gone."]
    lines += _stacks({rank: answers[rank] for rank in absent}, are_waiting=False)
    lines += _stacks({rank: answers[rank] for rank in waiters}, are_waiting=True)
    lines += _difference(differing)
    lines += ["", f"{fix} If this wait is normal, raise DIST_LAUNCH_WATCH."]
    return "\n".join(lines) + "\n"


def _awaited(answer: Answer, size: int) -> Iterable[int]:
    """The members of the groups on which its calls are incomplete; all ranks if none is known."""
    return [rank for ranks in answer.history.members.values() for rank in ranks] or range(size)


def _state(answer: Answer) -> object:
    pending = answer.history.pending
    return answer.place, pending and (pending.group, pending.number, pending.name)


def _is_joined(answer: Answer, answers: Mapping[int, Answer]) -> bool:
    """Whether every member of the group is known to be in this rank's call."""
    if (call := answer.history.pending) is None:
        return False
    theirs = [answers[rank].history.pending for rank in answer.history.members[call.group]]
    return all(other and other.identity == call.identity for other in theirs)


def _first_difference(histories: Mapping[int, History]) -> dict[int, Record]:
    """Each rank's part in the earliest call that differs, on a group where some rank is stuck."""
    stuck = {group for history in histories.values() for group in history.members}
    calls: dict[tuple[str, int], dict[int, Record]] = {}
    for rank, history in histories.items():
        for call in history.calls:
            if call.group in stuck:
                calls.setdefault((call.group, call.number), {})[rank] = call
    differing = (
        parts
        for _, parts in sorted(calls.items())
        if len({call.identity for call in parts.values()}) > 1
    )
    return next(differing, {})


def _difference(parts: Mapping[int, Record]) -> list[str]:
    ranks: dict[str, list[int]] = {}
    for rank in sorted(parts):
        ranks.setdefault(str(parts[rank]), []).append(rank)
    rarest = sorted(ranks, key=lambda call: len(ranks[call]))[:_MOST_GROUPS]
    rows = [f"  {name_ranks(ranks[call])}: {call}"[:_WIDTH] for call in rarest]
    return ["", f"The ranks first differ in {parts[min(parts)].title}:", *rows] if rows else []


def text_without_store(rank: int, own: Answer) -> str:
    lines = [
        f"dist-launch: rank {rank} has waited {own.waited:.0f} s for other ranks. The job goes on.",
        "",
        "No answer from the job's store. Its host, usually rank 0, is stopped or out of reach.",
        *_stacks({rank: own}, are_waiting=True),
    ]
    return "\n".join(lines) + "\n"


def _have(ranks: Iterable[int]) -> str:
    return "have" if len(list(ranks)) > 1 else "has"


def _stacks(answers: Mapping[int, Answer], are_waiting: bool) -> list[str]:
    """The rarest stacks come first, since the odd rank is usually the cause."""
    groups: dict[object, list[int]] = {}
    for rank in sorted(answers):
        groups.setdefault(_state(answers[rank]), []).append(rank)
    ordered = sorted(groups.values(), key=len)
    rest = [rank for ranks in ordered[_MOST_GROUPS - 1 : -1] for rank in ranks]
    lines = []
    for ranks in ordered[: _MOST_GROUPS - 1] + ordered[_MOST_GROUPS - 1 :][-1:]:
        stack, _, waits, *_ = answers[ranks[0]]
        if waits:
            state = f"waiting in {stack.call or 'an async call'}"
        else:
            state = "waiting for a collective on the device" if are_waiting else "not arrived"
        shown = list(map(str, stack.lines[: 2 if are_waiting else 4]))
        if stack.inside and not waits:
            shown.append(_FOR_A_WORKER if stack.is_loading else f"(inside {stack.inside})")
        if pending := answers[ranks[0]].history.pending:
            shown.append(f"({pending.title}: {pending})")
        lines += ["", f"{name_ranks(ranks)}, {state}:", *[f"  {s}"[:_WIDTH] for s in shown]]
    return [*lines, "", f"{name_ranks(rest)}: in other places."] if rest else lines
