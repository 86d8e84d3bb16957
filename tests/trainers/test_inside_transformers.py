"""Hugging Face's Trainer on two ranks, against one process."""

import pytest
from one_process import (
    SIZE,
    all_read,
    assert_matches,
    example_line,
    make_sentences,
    make_tagger,
    masked_loss,
    steps,
    train_tagger,
    train_towers,
)
from torch.utils.data import default_collate
from trainer_runs import DEADLINE, launch

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(DEADLINE + 20)]
RANKS = 2


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return launch("transformers_scenarios.py", RANKS, tmp_path_factory.mktemp("transformers"))


def test_the_example_prints_the_result_of_one_process_once(runs):
    first, *others = runs["example"]
    assert first.splitlines()[-1] == example_line()
    assert not any(others)


def test_init_describes_the_group_and_leaves_it(runs):
    assert runs["init"] == [(RANKS, True)] * RANKS


def test_clip_loss_with_batch_norm_and_exact_evaluation(runs):
    assert_matches(runs["clip"], train_towers(steps()), "step_losses", "similarity")


@pytest.mark.parametrize("name", ["clip, accumulated", "clip, accumulated, **kwargs"])
def test_accumulation_averages_the_micro_batches(runs, name):
    assert_matches(runs[name], train_towers(steps(accumulate=3)), "step_losses")


def test_each_index_comes_once_in_each_epoch(runs):
    assert all_read(runs["clip"]) == sorted([*range(SIZE)] * 2)


def test_a_run_resumes_in_the_middle_of_an_epoch(runs):
    assert_matches(runs["resumed"], train_towers(steps()))
    assert all_read(runs["resumed"]) == sorted(i for (batch,) in steps()[7:] for i in batch)


@pytest.mark.parametrize("name", ["func", "loss in the model"])
def test_the_trainer_multiplies_a_global_loss_by_the_number_of_ranks(runs, name):
    assert_matches(runs[name], train_towers(steps(), divide_by=1 / RANKS), "step_losses")


def test_the_trainer_multiplies_a_global_mean_with_its_own_count_too(runs):
    expected = train_tagger(steps(), divide_by=1 / RANKS)
    assert_matches(runs["tokens, own count"], expected, "step_losses")


@pytest.mark.parametrize("name", ["func, no labels", "func, no averaging"])
def test_it_multiplies_only_when_it_averages_labels_across_devices(runs, name):
    assert_matches(runs[name], train_towers(steps()), "step_losses")


def test_the_trainer_sums_the_micro_batches_of_a_loss_func(runs):
    expected = train_towers(steps(accumulate=3), divide_by=1)
    assert_matches(runs["func, no averaging, accumulated"], expected, "step_losses")


@pytest.mark.parametrize("name", ["tokens", "tokens, no averaging"])
def test_global_mean_with_num_items_in_batch_is_the_mean_of_the_whole_step(runs, name):
    joined = [[[i for batch in step for i in batch]] for step in steps(accumulate=3)]
    assert_matches(runs[name], train_tagger(joined), "step_losses")


def test_the_trainer_does_not_set_the_epoch_through_a_plain_loader(runs):
    assert_matches(runs["plain loader"], train_towers(steps(epochs=(0, 0))))


def test_our_sampler_refuses_the_default_loader(runs):
    assert all("return it from get_train_dataloader" in text for text in runs["sampler hook"])


def test_predict_returns_the_features_of_each_sample_once(runs):
    untrained = train_towers(steps=[])
    assert runs["predict"] == pytest.approx([untrained["similarity"]] * RANKS, abs=1e-11)


def test_compute_metrics_gets_each_sample_once(runs):
    labels = default_collate(make_sentences())["labels"].tolist()
    assert [result["labels"] for result in runs["own evaluation"]] == [labels] * RANKS


def test_the_evaluation_loss_includes_repeated_samples(runs):
    model, data = make_tagger(), make_sentences()
    padded = data + data[: -SIZE % 8]
    losses = [
        masked_loss(model, default_collate(padded[at : at + 8])).item() for at in range(0, SIZE, 8)
    ]
    expected = sum(losses[index // 8] for index in range(SIZE)) / SIZE
    assert runs["own evaluation"][0]["loss"] == pytest.approx(expected, rel=1e-6)
    assert expected != pytest.approx(masked_loss(model, default_collate(data)).item(), rel=1e-4)
