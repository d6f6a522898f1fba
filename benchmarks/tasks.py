"""Tasks and sampled replies: python -m benchmarks.tasks [questions replies].

Both sides of a row get the same loaded model.
"""

import json
import logging
import os
import sys
import tempfile
from functools import partial

import numpy as np
import torch
import transformers

import stages
from benchmarks.limit import body_operations, head_operations, share_of_cpu_limit
from benchmarks.measure import CORPORA, interleaved, row, timed
from benchmarks.scoring import race
from stages.models.memory import MemoryModel
from stages.scoring.batches import input_lengths
from stages.scoring.metrics import window_sums
from stages.scoring.scorer import sample_replies
from stages.scoring.session import Job, Sampling
from stages.util.executor import Executor
from stages.util.ragged import Ragged
from stages.windows.plan import Plan

MODEL, CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = (74, 95, 20)  # a twenty-fifth of PIQA, of ARC-Easy and of the HellaSwag sample
PROMPTS = {"path": str(CORPORA / "chat/self-instruct.alpaca.json")}


def load(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def questions():
    """The harness is timed on its requests alone. lmstages is timed on three whole calls, with the questions cached."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    (model, tokenizer), requests, results = load(MODEL), [], []
    datasets = ["piqa", "arc_easy", {"path": str(CORPORA / "tasks/hellaswag-sample.choices.jsonl")}]
    for dataset, count in zip(datasets, QUESTIONS, strict=True):
        rows = Ragged.open(stages.build("download", dataset=dataset, protocol="choices", role="eval") / "data")
        for question in (json.loads(rows.text(index)) for index in range(count)):
            pairs = ((question["contexts"][0], ending) for ending in question["continuations"])
            requests += [Instance("loglikelihood", {}, pair, 0) for pair in pairs]

    def harness(batch_size, some=requests):
        scored = HFLM(model, tokenizer=tokenizer, batch_size=batch_size).loglikelihood(some, disable_tqdm=True)
        return [value for value, _ in scored]

    def ours(limits=QUESTIONS):
        pairs = zip(datasets, limits, strict=True)
        results[:] = [stages.perplexity(model, tokenizer, one, protocol="choices", limit=limit) for one, limit in pairs]
        return np.concatenate([-window_sums(result.nll, result.plan) for result in results])

    ours((1, 1, 1))
    best = min((4, 8, 16), key=lambda size: timed(partial(harness, size, requests[148:196])).seconds)
    # The harness's float32 softmax drifts from the exact value by about 1e-5 of a long choice's log-likelihood.
    costs = race(ours, partial(harness, best), rounds=1, tolerance=3e-3)
    work = f"PIQA, ARC-Easy and HellaSwag, SmolLM2-135M, {sum(QUESTIONS)} questions"
    share = share_of_cpu_limit(sum(operations(model, result.plan) for result in results), costs[0].seconds)
    row(work, "lm-evaluation-harness", *costs, 2, f"{share}; its best batch size, {best}")


def operations(model, plan):
    """The work of a task in which each question's context runs once."""
    is_first_choice = np.diff(plan.group, prepend=-1) != 0
    lengths = input_lengths(plan)
    known = np.where(is_first_choice, 0, lengths - plan.scored + 1)
    return body_operations(model, lengths, known) + head_operations(model, plan.scored.sum())


def replies(count=32, tokens=64):
    """Both sample from the whole distribution, in one batch. Their replies differ, and so do their lengths."""
    (model, tokenizer), written = load(CHAT_MODEL), {}
    settings = {"dataset": PROMPTS, "model": CHAT_MODEL, "replies": "sampled", "role": "eval"}
    prompts = Ragged.open(stages.build("tokenize", **settings) / "data")
    batch = tokenizer.pad({"input_ids": [prompts[index].tolist() for index in range(count)]}, padding_side="left")
    batch = {name: torch.tensor(values) for name, values in batch.items()}

    def ours():
        plan = Plan.of(prompts.offsets[:count], prompts.lengths[:count])
        job = Job(prompts, plan, 2048, len(tokenizer), sampling=Sampling(0, tokens, ()))
        written["ours"] = sum(map(len, sample_replies(MemoryModel(model), job, Executor())[0]))

    def generate():
        new = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=tokens)[:, batch["input_ids"].shape[1] :]
        ended = (new == tokenizer.eos_token_id).cumsum(1)
        written["theirs"] = int(((ended == 0) | ((ended == 1) & (new == tokenizer.eos_token_id))).sum())

    costs = interleaved(partial(timed, ours), partial(timed, generate), rounds=1)
    work = f"Sampling {count} replies of up to {tokens} tokens, SmolLM2-135M-Instruct"
    row(work, "batched `generate`", *costs, 1, f"{written['ours']:,} tokens against {written['theirs']:,}")


@torch.no_grad()
def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(LMSTAGES_HOME=home, LMSTAGES_DATA=str(CORPORA))
        for benchmark in (questions, replies):
            if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
                benchmark()


if __name__ == "__main__":
    main()
