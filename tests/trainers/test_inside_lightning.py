"""Lightning's Trainer on three ranks, against one process."""

import pytest
from one_process import (
    SIZE,
    all_read,
    assert_matches,
    example_line,
    steps,
    train_tagger,
    train_towers,
)
from trainer_runs import DEADLINE, launch

import dist_world

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(DEADLINE + 20)]
RANKS = 3


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return launch("lightning_scenarios.py", RANKS, tmp_path_factory.mktemp("lightning"))


def test_the_example_prints_the_result_of_one_process_once(runs):
    assert runs["example"] == [example_line() + "\n", "", ""]


def test_init_describes_the_group_and_leaves_it(runs):
    assert runs["init"] == [(RANKS, True)] * RANKS


def test_clip_loss_with_batch_norm_and_exact_validation(runs):
    assert_matches(runs["clip"], train_towers(steps()), "batch_losses", "similarity")


def test_accumulation_divides_a_short_last_step_by_the_full_number(runs):
    expected = train_towers(steps(accumulate=2), divide_by=2)
    assert_matches(runs["clip, accumulated"], expected, "batch_losses", "similarity")


def test_global_mean(runs):
    assert_matches(runs["tokens"], train_tagger(steps()), "batch_losses")


def test_accumulation_averages_the_micro_batches_global_means(runs):
    expected = train_tagger(steps(accumulate=2), divide_by=2)
    assert_matches(runs["tokens, accumulated"], expected, "batch_losses")


def test_each_index_comes_once_in_each_epoch(runs):
    assert all_read(runs["no validation"]) == sorted([*range(SIZE)] * 2)


def test_rank_zero_only_on_a_hook(runs):
    assert [result["epochs_on_rank_zero"] for result in runs["clip"]] == [[0, 1], [], []]


def test_lightning_does_not_set_the_epoch_of_a_batch_sampler(runs):
    assert_matches(runs["no set_epoch"], train_towers(steps(epochs=(0, 0))))


def test_lightning_sets_the_epoch_of_a_sampler(runs):
    for rank, result in enumerate(runs["Sampler"]):
        world = dist_world.WorldInfo(rank, RANKS)
        sampler = dist_world.Sampler(SIZE, shuffle=True, drop_last=True, world=world)
        first = list(sampler)
        sampler.set_epoch(1)
        assert result["read"] == first + list(sampler)


def test_a_resumed_run_goes_on_with_the_order_of_the_next_epoch(runs):
    assert_matches(runs["resumed"], train_towers(steps()))
    assert all_read(runs["resumed"]) == [*range(SIZE)]


def test_set_epoch_in_a_hook_is_too_late_after_resuming(runs):
    assert_matches(runs["resumed, hook"], train_towers(steps(epochs=(0, 0))))


def test_sync_dist_rounds_the_mean_count_down(runs):
    assert all_read(runs["our validation"]) == [*range(SIZE)]
    for result in runs["our validation"]:
        assert result["synced"] == pytest.approx(sum(range(SIZE)) / (SIZE - SIZE % RANKS))


def test_without_sync_dist_each_rank_logs_its_own_mean(runs):
    for result in runs["our validation"]:
        assert result["not synced"] == pytest.approx(sum(result["read"]) / len(result["read"]))
    assert len({result["not synced"] for result in runs["our validation"]}) == RANKS


def test_the_sampler_of_lightning_repeats_samples(runs):
    read = all_read(runs["their validation"])
    assert read == sorted([*range(SIZE), 0, 1])
    assert runs["their validation"][0]["synced"] == pytest.approx(sum(read) / len(read))


def test_a_sampler_refuses_to_be_sharded_again(runs):
    assert all("use_distributed_sampler=False" in text for text in runs["both shard"])


def test_by_default_lightning_refuses_a_batch_sampler(runs):
    assert all("use_distributed_sampler=False" in text for text in runs["both shard batches"])
