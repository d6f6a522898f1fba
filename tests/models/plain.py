"""What a model's own forward pass gives on the windows that `evaluate` scores by default."""

from pathlib import Path

import torch
from transformers import AutoTokenizer

import stages

SEQLEN = 32


def evaluate(model, tokenizer=None, **settings):
    return stages.perplexity(model, tokenizer, **{"dataset": {"path": "corpus"}, "seqlen": SEQLEN} | settings)


def windows(seqlen=SEQLEN):
    ids = torch.tensor(AutoTokenizer.from_pretrained("llama")(Path("corpus/test.txt").read_text()).input_ids)
    return ids[: len(ids) // seqlen * seqlen].view(-1, seqlen)


@torch.no_grad()
def log_probabilities(model, seqlen=SEQLEN):
    rows = [model.eval()(window[None, :-1]).logits[0, 1 - seqlen :] for window in windows(seqlen)]
    return torch.cat(rows).double().log_softmax(1)


def own_nll(model, seqlen=SEQLEN):
    return -log_probabilities(model, seqlen).gather(1, windows(seqlen)[:, 1:].reshape(-1, 1))[:, 0].numpy()


def own_kl(model, reference):
    ours, theirs = log_probabilities(model), log_probabilities(reference)
    return (theirs.exp() * (theirs - ours)).sum(1).mean().item()
