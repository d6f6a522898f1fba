"""The scorer beside its peers, on the CPU: python -m benchmarks.scoring [gptq lambada sliding candidates] [--quick].

Both sides get the same loaded model. Each row says how much of its corpus it scores, and its share of the limit.
"""

import argparse
import copy
import json
import logging
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.limit import body_operations, head_operations, share_of_cpu_limit
from benchmarks.measure import CORPORA, Cost, command, interleaved, row, timed
from stages.models.memory import MemoryModel
from stages.scoring.batches import input_lengths
from stages.scoring.scorer import score, write_reference
from stages.scoring.session import Job
from stages.tokens.frozen import freeze
from stages.tokens.loading import load_tokenizer
from stages.tokens.passages import encode_passages
from stages.tokens.tokenizer import as_tokenizer
from stages.util.executor import Executor
from stages.windows import protocols

GPT2, SMOLLM2, PYTHIA = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"
TITLES = {GPT2: "GPT-2", SMOLLM2: "SmolLM2-135M"}
TOLERANCE = 2e-4


class Subject:
    """A loaded model, and the start of WikiText-2's test split in its tokens."""

    def __init__(self, name):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.tokenizer = load_tokenizer(name)
        self.encoder, self.specials = as_tokenizer(self.tokenizer).encoder(), freeze(self.tokenizer).specials
        lines = (CORPORA / "wikitext-2-raw/wiki.test.raw").read_text(encoding="utf-8").splitlines(keepends=True)
        self.ids = self.encoder.encode_all(["\n\n".join(line if line.strip() else "" for line in lines[:300])])
        self.tensor = torch.from_numpy(self.ids.values.astype(np.int64))[None]
        self.model(self.tensor[:, :8])  # reads the weights in

    def plan(self, ids, windows, seqlen, limit, stride=None, context=None):
        options = {"stride": stride, "bos": "tokenizer", "specials": self.specials, "context": context}
        return protocols.plan(ids.offsets, windows, seqlen=seqlen, **options).first_groups(limit)

    def arguments(self, model, ids, plan, seqlen, **settings):
        """Those of `score` and `write_reference`."""
        return MemoryModel(model), Job(ids, plan, seqlen, self.specials["vocab_size"], **settings), Executor()

    def operations(self, plan):
        return body_operations(self.model, input_lengths(plan)) + head_operations(self.model, plan.scored.sum())

    def window_losses(self, windows, seqlen, count, stride=None):
        plan = self.plan(self.ids, windows, seqlen, count, stride)
        nll = score(*self.arguments(self.model, self.ids, plan, seqlen)).arrays["nll"]
        return [part.mean(dtype=np.float64) for part in np.split(nll, np.cumsum(plan.scored)[:-1])]

    def loop_losses(self, seqlen, count, stride):
        """The loop of the transformers guide, which at a stride of `seqlen` is also the plain one."""
        losses = []
        for index in range(count):
            window = self.tensor[:, index * stride : index * stride + seqlen]
            labels = window.clone()
            labels[:, : seqlen - stride if index else 0] = -100
            losses.append(self.model(window, labels=labels).loss.item())
        return losses


def race(ours, peer, rounds, tolerance=TOLERANCE):
    """The median cost of each, once their results are seen to be equal."""
    results = {}
    contenders = (partial(timed, lambda work=work: results.update({work: work()})) for work in (ours, peer))
    costs = interleaved(*contenders, rounds=rounds)
    np.testing.assert_allclose(results[ours], results[peer], rtol=0, atol=tolerance)
    return costs


def gptq_sides(subject, seqlen, count):
    return {
        "ours": partial(subject.window_losses, "disjoint", seqlen, count),
        "plain": partial(subject.loop_losses, seqlen, count, seqlen),
    }


def gptq(quick):
    seqlen, count, rounds = (128, 2, 1) if quick else (1024, 4, 3)
    for name, title in TITLES.items():
        subject = Subject(name)
        ours, plain = race(*gptq_sides(subject, seqlen, count).values(), rounds)
        share = share_of_cpu_limit(
            subject.operations(subject.plan(subject.ids, "disjoint", seqlen, count)), ours.seconds
        )
        measure = [sys.executable, "-m", "benchmarks.scoring", *["--quick"] * quick, "--memory", name]
        ours_peak, plain_peak = (float(command([*measure, side]).output) for side in ("ours", "plain"))
        note = f"{share} (aim: 75%); memory is the peak above the weights"
        work = f"`gptq`, {title}, {count} windows of {seqlen}"
        row(
            work, "the plain transformers loop", Cost(ours.seconds, ours_peak), Cost(plain.seconds, plain_peak), 2, note
        )


def peak_memory(name, side, quick):
    """Megabytes that one side of `gptq` adds to a new process that holds the weights. Linux only."""

    def megabytes(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    work = gptq_sides(Subject(name), 128 if quick else 1024, 2)[side]
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = megabytes("VmRSS")
    work()
    return megabytes("VmHWM") - before


def sliding(quick):
    subject = Subject(PYTHIA)
    seqlen, count, rounds = (256, 3, 1) if quick else (2048, 6, 2)
    ours = partial(subject.window_losses, "sliding", seqlen, count, seqlen // 2)
    costs = race(ours, partial(subject.loop_losses, seqlen, count, seqlen // 2), rounds)
    plan = subject.plan(subject.ids, "sliding", seqlen, count, seqlen // 2)
    share = share_of_cpu_limit(subject.operations(plan), costs[0].seconds)
    row(f"`sliding` at half stride, Pythia-70m, {count} windows of {seqlen}", "the guide's loop", *costs, 2, share)


def lambada(quick):
    """The harness is timed on its requests alone, without the seconds that it takes to set up a task."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    subject = Subject(PYTHIA)
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    count, trial, rounds = (16, 4, 1) if quick else (256, 48, 2)
    lines = (CORPORA / "lambada/lambada_test.jsonl").read_text(encoding="utf-8").splitlines()
    texts = [json.loads(line)["text"] for line in lines[:count]]
    pairs = (text.rpartition(" ") for text in texts)
    requests = [Instance("loglikelihood", {}, (context, " " + word), 0) for context, _, word in pairs]

    def harness(batch_size, limit):
        model = HFLM(subject.model, tokenizer=subject.tokenizer, batch_size=batch_size)
        return model.loglikelihood(requests[:limit], disable_tqdm=True)

    def planned():
        ids, context = encode_passages(as_tokenizer(subject.tokenizer), texts, "harness")
        return ids, subject.plan(ids, "passages", 2048, None, context=context)

    def ours():
        ids, plan = planned()
        arrays = score(*subject.arguments(subject.model, ids, plan, 2048, accuracy=True)).arrays
        firsts = np.cumsum(plan.scored) - plan.scored
        return np.stack([-np.add.reduceat(arrays["nll"], firsts), np.minimum.reduceat(arrays["correct"], firsts)], 1)

    harness(1, 2)
    best = min((1, 2, 4, 8, 16), key=lambda size: timed(partial(harness, size, trial)).seconds)
    # A passage scores a token or two, so the rounding of Pythia's logits, which pass 1,000, is not averaged away.
    costs = race(ours, partial(harness, best, count), rounds, tolerance=2e-2)
    note = f"{share_of_cpu_limit(subject.operations(planned()[1]), costs[0].seconds)}; its best batch size, {best}"
    row(f"LAMBADA, Pythia-70m, {count} passages", "lm-evaluation-harness", *costs, 3, note)


def rounded(model, bits):
    model = copy.deepcopy(model)
    for weight in model.transformer.h.parameters():
        if weight.ndim == 2:
            step = weight.abs().amax(0) / (2 ** (bits - 1) - 1)
            weight.div_(step).round_().mul_(step)
    return model


def candidates(quick):
    subject = Subject(GPT2)
    seqlen, rounds = (32, 1) if quick else (1024, 2)
    models = [rounded(subject.model, bits) for bits in range(4, 9)]
    text = (subject.ids, subject.plan(subject.ids, "disjoint", seqlen, 1), seqlen)

    def ours():
        with tempfile.TemporaryDirectory() as folder:
            write_reference(*subject.arguments(subject.model, *text), Path(folder))
            runs = [score(*subject.arguments(model, *text, reference=Path(folder))).arrays for model in models]
        return [[arrays[name].mean() for name in ("nll", "reference_nll", "kl", "agree")] for arrays in runs]

    def both(model):
        window = subject.tensor[:, :seqlen]
        log_q, log_p = (each(window).logits[0, :-1].log_softmax(1) for each in (model, subject.model))
        nll, reference_nll = (torch.nn.functional.nll_loss(log, window[0, 1:]) for log in (log_q, log_p))
        kl = torch.nn.functional.kl_div(log_q, log_p, log_target=True, reduction="batchmean")
        return [nll, reference_nll, kl, (log_q.argmax(1) == log_p.argmax(1)).float().mean()]

    costs = race(ours, lambda: [both(model) for model in models], rounds)
    work = f"Five GPT-2 candidates against one reference, one window of {seqlen}"
    # Six bodies run. Each candidate runs its own head and the reference's.
    operations = 6 * body_operations(subject.model, [seqlen - 1]) + 10 * head_operations(subject.model, seqlen - 1)
    note = (
        f"{share_of_cpu_limit(operations, costs[0].seconds)}; weights rounded to 4-8 bits; writing the cache included"
    )
    row(work, "running both models for each", *costs, 2, note)


ROWS = {function.__name__: function for function in (gptq, lambada, sliding, candidates)}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--memory", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.memory:
        print(peak_memory(*arguments.memory, arguments.quick))
        return
    for name in arguments.rows or ROWS:
        ROWS[name](arguments.quick)


if __name__ == "__main__":
    main()
