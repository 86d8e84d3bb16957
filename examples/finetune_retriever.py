"""Fine-tune a pretrained retriever to find the function that a docstring describes.

    python finetune_retriever.py    # starts three ranks itself; under a launcher it only trains

The functions are those of Python's standard library. It needs transformers, which downloads the
model (90 MB). It fails unless held-out recall rises and the first steps match one process.
"""

import ast
import itertools
import random
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import dist_autograd
import dist_collectives
import dist_launch
import dist_world
from dist_autograd.losses import info_nce_loss
from dist_rankzero import rank_zero_print

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RANKS, STEPS, COMPARED_STEPS = 3, 16, 3
BATCH, CHUNK = 50, 9  # the ranks get 17, 17 and 16 queries
HELD_OUT, SCALE = 400, 20.0
QUERY_TOKENS, CODE_TOKENS = 16, 32


class Example(NamedTuple):
    query: str
    code: str
    hard_negative: str  # the next function of the same file


def documented_functions(path: Path) -> Iterator[tuple[str, str]]:
    """The first line of each docstring, and the function's code without it."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.FunctionDef) and len(node.body) > 1:
            summary = (ast.get_docstring(node) or "").partition("\n")[0]
            if len(summary.split()) >= 4:
                yield summary, " ".join([node.name, *map(ast.unparse, node.body[1:])])


def load_examples() -> tuple[list[Example], list[Example]]:
    """For training and held out. No file is in both."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    random.Random(0).shuffle(paths)
    training, held_out = [], []
    for path in paths:
        functions = itertools.pairwise(documented_functions(path))
        part = held_out if len(held_out) < HELD_OUT else training
        part += [Example(query, code, other) for (query, code), (_, other) in functions]
    return training, held_out[:HELD_OUT]


class Retriever(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.bert = transformers.AutoModel.from_pretrained(MODEL)
        self.bert.embeddings.requires_grad_(False)
        self.eval()  # with dropout, one process would draw other masks than three

    def tokenize(self, texts: list[str], length: int) -> transformers.BatchEncoding:
        options = {"max_length": length, "padding": True, "truncation": True}
        return self.tokenizer(texts, return_tensors="pt", **options).to(self.bert.device)

    def forward(self, tokens: transformers.BatchEncoding) -> Tensor:
        hidden = self.bert(**tokens).last_hidden_state
        return F.normalize((hidden * tokens.attention_mask[..., None]).sum(1))


Backward = Callable[[list[transformers.BatchEncoding], Tensor], Tensor]


def fit(model: Retriever, data: list[Example], steps: int, backward: Backward) -> Tensor:
    """Returns the loss and the gradient's norm of each step."""
    # One query's negative may be another's positive. Equal code gets one id, so that is no error.
    id_of = {code: i for i, example in enumerate(data) for code in example[1:]}
    optimizer, history = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for indices in itertools.islice(dist_world.BatchSampler(data, BATCH, shuffle=True), steps):
        queries, positives, negatives = map(list, zip(*[data[i] for i in indices], strict=True))
        tokens = [model.tokenize(queries, QUERY_TOKENS)]
        tokens += [model.tokenize(codes, CODE_TOKENS) for codes in (positives, negatives)]
        ids = torch.tensor([[id_of[code] for code in codes] for codes in (positives, negatives)])
        optimizer.zero_grad()
        loss = backward(tokens, ids)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        history.append([loss.item(), norm.item()])
        rank_zero_print(f"  step {len(history):2}: loss {loss:.5f}, gradient {norm:.5f}")
    return torch.tensor(history)


@torch.no_grad()
def recall(model: Retriever, data: list[Example]) -> float:
    """The share of queries whose own function comes first among all."""
    mine = [data[i] for i in dist_world.Sampler(data)]
    queries = model(model.tokenize([example.query for example in mine], QUERY_TOKENS))
    codes = model(model.tokenize([example.code for example in mine], CODE_TOKENS))
    queries, codes = dist_collectives.all_gather((queries, codes))
    return ((queries @ codes.T).argmax(1).cpu() == torch.arange(len(data))).float().mean().item()


def on_each_rank(training: list[Example], held_out: list[Example]) -> tuple[Tensor, float, float]:
    with dist_launch.init() as job:
        model = Retriever().to(job.device)
        encoder = DistributedDataParallel(model)

        def backward(tokens: list[transformers.BatchEncoding], ids: Tensor) -> Tensor:
            def loss_fn(queries: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
                return info_nce_loss(
                    queries, positives, SCALE, negatives=negatives, ids=ids[0], negative_ids=ids[1]
                )

            return dist_autograd.cached_backward([encoder] * 3, tokens, loss_fn, chunk_size=CHUNK)

        before = recall(model, held_out)
        return fit(model, training, STEPS, backward), before, recall(model, held_out)


def on_one_process(training: list[Example]) -> Tensor:
    """The first steps in plain torch, with the whole batch's activations and logits."""
    model = Retriever()

    def backward(tokens: list[transformers.BatchEncoding], ids: Tensor) -> Tensor:
        queries, *candidates = map(model, tokens)
        repeats = (ids[0, :, None] == ids.flatten()).fill_diagonal_(False)
        logits = (SCALE * queries @ torch.cat(candidates).T).masked_fill(repeats, -torch.inf)
        loss = F.cross_entropy(logits, torch.arange(len(logits)))
        loss.backward()
        return loss.detach()

    return fit(model, training, COMPARED_STEPS, backward)


def main() -> None:
    training, held_out = load_examples()
    if dist_world.get_world_info().launcher:
        on_each_rank(training, held_out)
        return
    print("one process, in plain torch:")
    alone = on_one_process(training)
    print(f"{RANKS} ranks, in chunks of {CHUNK}:", flush=True)
    history, before, after = dist_launch.spawn(on_each_rank, (training, held_out), nprocs=RANKS)[0]

    gap = (history[:COMPARED_STEPS] / alone - 1).abs().max()
    print(f"the first {COMPARED_STEPS} losses and gradients are within {gap:.1e} of one process's")
    print(f"recall@1 among {len(held_out)} held-out functions: {before:.1%}, then {after:.1%}")
    if not gap < 1e-3:
        raise SystemExit("The ranks did not match one process.")
    if not after > before:
        raise SystemExit("Held-out recall did not rise.")


if __name__ == "__main__":
    main()
