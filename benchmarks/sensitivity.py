"""How well the estimates rank tensors, against swapping each in alone, and what they cost.

python -m benchmarks.sensitivity [experts pythia smollm2]
"""

import copy
import sys
import tempfile
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
import transformers

from benchmarks.measure import CORPORA, command, interleaved, row, timed
from benchmarks.scoring import Subject
from stages.models.memory import MemoryModel
from stages.scoring.session import Job
from stages.tensors.estimate import EstimateSession
from stages.tensors.importance import ImportanceSession
from stages.tensors.measure import measure
from stages.util.executor import Executor
from stages.util.ragged import Ragged
from stages.windows.plan import Plan
from tests.scoring.tiny import tiny
from tests.tensors.damage import DAMAGES, damaged

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
BACKWARD_PASSES = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
for ids in torch.randint(1000, (4, 1, 512)):
    embeddings = model.get_input_embeddings()(ids)
    torch.autograd.grad(model(inputs_embeds=embeddings, labels=ids).loss, embeddings)
"""


def subjects(name):
    """The model, its text, and the count and length of the windows."""
    if name == "experts":
        model = tiny("mixtral", num_hidden_layers=4, num_local_experts=8, initializer_range=0.05)
        return model, Ragged.of([np.random.default_rng(0).integers(3, 300, 2048)]), 32, 64
    subject = Subject("EleutherAI/pythia-70m" if name == "pythia" else SMOLLM2)
    return subject.model, subject.ids, 2 if name == "pythia" else 4, 256


def ranking(name, reference, job):
    checked = slice(0, None, 2 if name == "smollm2" else 1)  # in the order of the estimates
    for damage in DAMAGES:
        model = MemoryModel(damaged(copy.deepcopy(reference), damage))
        found = measure(model, MemoryModel(reference), job, Executor(), checked)
        frame = pd.DataFrame(found["tensors"]).dropna(subset="kl_measured")
        correlation = frame["kl"].rank().corr(frame["kl_measured"].rank())
        ratio = (frame["kl"] / frame["kl_measured"]).median()
        total = sum(tensor["kl"] for tensor in found["tensors"])
        print(
            f"| Ranking {len(frame)} tensors of {name} after {damage} | swapping each in | | | {correlation:.2f} | "
            f"0.9 | the median estimate is {ratio:.2f} of its swap; the sum is {total:.3g}, and all at once give "
            f"{found['kl_divergence']:.3g} |",
            flush=True,
        )


def cost(reference, job):
    model = MemoryModel(damaged(copy.deepcopy(reference), "rounding"))
    window, job = torch.from_numpy(job.ids.values[:1024].astype(np.int64)), replace(job, plan=Plan.of([0], 1025))
    sessions = {
        "Estimating every tensor": (EstimateSession(model, MemoryModel(reference), job), 6),
        "The importance of every weight": (ImportanceSession(MemoryModel(reference), job), 3),
    }
    for work, (session, passes) in sessions.items():
        ours, peer = (
            partial(timed, partial(session.score, np.arange(1))),
            partial(timed, lambda: reference(window[None])),
        )
        costs = interleaved(ours, peer, rounds=1)
        row(f"{work} of SmolLM2-135M on 1,024 tokens", "one forward pass", *costs, round(1 / passes, 2))


def memory(reference):
    """The peer keeps a window's activations, and computes no weight's gradient."""
    with tempfile.TemporaryDirectory() as folder:
        damaged(copy.deepcopy(reference)).save_pretrained(f"{folder}/rounded")
        keys = [f"reference={SMOLLM2}", f"tokenizer={SMOLLM2}", "dataset=wikitext2", "seqlen=512", "budget=2048"]
        words = [sys.executable, "-m", "stages", "sensitivity", f"{folder}/rounded", *keys]
        ours = command(words, LMSTAGES_HOME=f"{folder}/home", LMSTAGES_DATA=CORPORA).megabytes
    peer = command([sys.executable, "-c", BACKWARD_PASSES, SMOLLM2]).megabytes
    tensor = max(weight.nbytes for weight in reference.parameters()) / 2**20
    print(
        f"| The peak memory of `sensitivity`, SmolLM2-135M, windows of 512 | plain backward passes | {ours:.0f} MB | "
        f"{peer:.0f} MB | | the peer and one tensor of {tensor:.0f} MB | |"
    )


@torch.no_grad()
def main():
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or ("experts", "pythia", "smollm2"):
        reference, ids, count, seqlen = subjects(name)
        starts = np.arange(count) * (len(ids.values) // count)
        job = Job(ids, Plan.of(starts, seqlen), seqlen, reference.config.vocab_size)
        ranking(name, reference, job)
        if name == "smollm2":
            cost(reference, job)
            memory(reference)


if __name__ == "__main__":
    main()
