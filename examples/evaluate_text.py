"""Exact distributed evaluation of outputs that differ in length.

    python evaluate_text.py   # starts three ranks itself; it also runs under any launcher

Each prompt counts once, and the outputs come back in the order of the prompts.
"""

import torch
from torch.nn.utils.rnn import pad_sequence

import dist_collectives
import dist_launch
import dist_world
from dist_rankzero import rank_zero_print

PROMPTS = ["level", "tensor", "refer", "gradient", "a", "rank", "rotator", "gather", "noon", "sum"]
PAD = 0


def generate(prompt: str) -> str:
    """Stands where a language model would: it reads its prompt backwards."""
    return prompt[::-1]


def evaluate() -> list[str]:
    with dist_launch.init():
        index = list(dist_world.Sampler(PROMPTS))
        mine = [generate(PROMPTS[position]) for position in index]

        # As text, which is pickled.
        outputs = dist_collectives.all_gather_samples_object(mine, index, total=len(PROMPTS))

        # As tokens. Each rank has padded to its own longest output; pad= evens that out.
        tokens = [torch.tensor(list(text.encode())) for text in mine]
        padded = pad_sequence(tokens, batch_first=True, padding_value=PAD)
        everyone = dist_collectives.all_gather_samples(padded, index, pad=PAD)

        matches = sum(output == prompt for output, prompt in zip(outputs, PROMPTS, strict=True))
        rank_zero_print(f"{matches} of {len(outputs)} outputs equal their prompt")
        rank_zero_print(f"{int((everyone != PAD).sum())} tokens in {len(everyone)} outputs")
    return outputs


if __name__ == "__main__":
    if dist_world.get_world_info().launcher:
        evaluate()
    else:
        dist_launch.spawn(evaluate, nprocs=3)
