"""SLURM's two notations."""

import itertools
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_world import WorldError, detect
from dist_world._slurm import first_host, tasks_on_node

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("host[1-3],host5", "host1"),
        ("c[042-043,045]", "c042"),
        ("n[8-11]", "n8"),
        ("tux[2,1-2]", "tux2"),
        ("rack[0-1]_blade[0-1]", "rack0_blade0"),
        ("n[1-2]-ib", "n1-ib"),
        ("n[ 07-9 , 3]", "n07"),
        ("a b,,c", "a"),
    ],
)
def test_host_lists(text, first):
    assert first_host(text) == first


@pytest.mark.parametrize(
    "text",
    ["n[3-1]", "n[]", "n[a-c]", "n[1-2", "n1]", "n[[1]]", "n[1,]", ",", "$NODES", "a,b[2-1]"],
)
def test_bad_host_lists_are_refused_before_the_first_host(text):
    with pytest.raises(ValueError, match=r"^it |range"):
        first_host(text)


@pytest.mark.parametrize("text", ["n[0-1000000]", "n[1-1000000],a", "r[0-999]" * 50])
def test_more_than_a_million_hosts_are_refused(text):
    with pytest.raises(ValueError, match="limit of 1,000,000 hosts"):
        first_host(text)


def test_neither_list_is_expanded():
    tracemalloc.start()
    try:
        assert first_host("n[0000001-1000000]") == "n0000001"
        assert tasks_on_node("2(x999999999999),5", 999999999999) == 5
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()


@st.composite
def brackets(draw):
    """A bracket's text, and the strings it stands for."""
    items, names = [], []
    ranges = st.tuples(st.integers(0, 120), st.integers(0, 3), st.integers(1, 4))
    for first, more, width in draw(st.lists(ranges, min_size=1, max_size=2)):
        run = [str(number).zfill(width) for number in range(first, first + more + 1)]
        items.append(f"{run[0]}-{run[-1]}" if more else run[0])
        names += run
    return f"[{','.join(items)}]", names


literals = st.text("ab1-_.", min_size=1, max_size=3).map(lambda text: (text, [text]))
patterns = st.lists(literals | brackets(), min_size=1, max_size=3)


@seeded
@given(st.lists(patterns, min_size=1, max_size=3), st.sampled_from([",", " ", ",,", ", "]))
def test_a_host_list_is_the_product_of_its_parts(words, separator):
    text = separator.join("".join(part for part, _ in word) for word in words)
    products = (itertools.product(*(names for _, names in word)) for word in words)
    names = ["".join(name) for product in products for name in product]
    assert first_host(f"{text},n[1-{1_000_000 - len(names)}]") == first_host(text) == names[0]
    with pytest.raises(ValueError, match="limit of"):
        first_host(f"{text},n[0-{1_000_000 - len(names)}]")


@seeded
@given(st.lists(st.integers(1, 3) | st.integers(1, 200), min_size=1, max_size=20))
def test_task_counts_undo_slurms_compression(counts):
    runs = [(tasks, len(list(run))) for tasks, run in itertools.groupby(counts)]
    text = ",".join(f"{tasks}(x{n})" if n > 1 else str(tasks) for tasks, n in runs)
    assert [tasks_on_node(text, node) for node in range(len(counts))] == counts
    with pytest.raises(ValueError, match="no entry"):
        tasks_on_node(text, len(counts))


@seeded
@given(
    st.sampled_from(["SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE"]),
    st.text("n019[](x),- \r", max_size=12),
)
def test_any_text_gives_a_clean_answer_or_names_the_variable(name, text):
    step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "999", "SLURM_NODEID": "0"}
    try:
        info, error = detect(step | {name: text}), None
    except WorldError as caught:
        info, error = None, str(caught)
    if info is None:
        assert error.startswith(f"{name}={text!r}")
    else:
        assert not set(info.master_addr or "") & set("[](), \r")
        assert info.local_world_size is None or 1 <= info.local_world_size <= 999
