"""Checkpoints of several gigabytes: python -m benchmarks.checkpoints [surroundings by_layer] [--quick].

The weights are random, and in the system's file cache for both sides.
"""

import argparse
import hashlib
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.measure import CORPORA, command, interleaved, row, timed
from stages.models.pytorch.fingerprint import fingerprint

TOKENIZER, SEQLEN = "openai-community/gpt2", 128
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 12, "num_attention_heads": 16}
DEEP = SIZES | {"num_hidden_layers": 27}  # 8 GB in float32
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
BARE = """
import sys, torch
from transformers import AutoModelForCausalLM

model, ids = AutoModelForCausalLM.from_pretrained(sys.argv[1]), torch.arange(int(sys.argv[2]))[None]
with torch.no_grad():
    print(model(ids, labels=ids).loss.item())
"""


def whole_command(folder, home, size):
    """Each round changes a weight, so the checkpoint is new. Its text was tokenized for an earlier one."""
    weights = folder / "model.safetensors"
    words = [sys.executable, "-m", "stages.evaluate", f"model={folder}", "dataset=wikitext2", f"seqlen={SEQLEN}"]

    def ours():
        with weights.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(os.urandom(2))  # the low bits of the last float
        return command([*words, "limit=1", "device=cpu"], LMSTAGES_HOME=home, LMSTAGES_DATA=CORPORA)

    ours()
    costs = interleaved(ours, partial(command, [sys.executable, "-c", BARE, folder, SEQLEN]))
    work = f"`evaluate` on a new {size} checkpoint, one window of {SEQLEN}"
    row(work, "a bare load and one pass", *costs, round(1 / 1.3, 2))


def reference_in_memory(model, size):
    def with_sha256():
        digest = hashlib.sha256()
        for weight in model.state_dict().values():
            digest.update(weight.numpy().data)
        digest.update(model(torch.arange(8)[None]).logits.numpy().data)

    costs = interleaved(partial(timed, lambda: fingerprint(model, 2048)), partial(timed, with_sha256))
    row(f"Recognizing a reference of {size} in memory", "SHA-256 and a pass over 8 tokens", *costs, 4)


def new_model(sizes):
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=50257, **sizes)).eval()
    return model, f"{4 * model.num_parameters() / 1e9:.1f} GB"


def save(model, folder):
    model.save_pretrained(folder, max_shard_size="50GB")
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    os.sync()


def surroundings(root, quick):
    model, size = new_model(TINY if quick else SIZES)
    reference_in_memory(model, size)
    save(model, root / "model")
    del model
    whole_command(root / "model", root / "home", size)


def by_layer(root, quick):
    """The text is tokenized and the weights are hashed beforehand."""
    model, size = new_model(TINY if quick else DEEP)
    save(model, root / "model")
    del model
    words = [sys.executable, "-m", "stages", "evaluate", root / "model", "dataset=wikitext2", "device=cpu", "--json"]
    variables, max_memory = {"LMSTAGES_HOME": root / "home", "LMSTAGES_DATA": CORPORA}, "1MB" if quick else "1GB"
    command([*words, "seqlen=8", "limit=1"], **variables)
    words += ["seqlen=1024", "limit=4", "--force"]
    sides = (partial(command, [*words, *more], **variables) for more in ([f"max_memory={max_memory}"], []))
    costs = interleaved(*sides, rounds=1)
    losses = [json.loads(cost.output.splitlines()[0])["loss"] for cost in costs]
    if abs(losses[0] - losses[1]) > 1e-5:
        raise RuntimeError(f"The losses differ: {losses}")
    work = f"A checkpoint of {size} with max_memory={max_memory}, 4,096 tokens"
    row(work, "the resident model", *costs, round(1 / 1.2, 2), "aim: under 2,000 MB")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--quick", action="store_true", help="a tiny model, to see that it runs")
    arguments = parser.parse_args()
    for benchmark in (surroundings, by_layer):
        if benchmark.__name__ in arguments.names or not arguments.names:
            with tempfile.TemporaryDirectory() as root:
                benchmark(Path(root), arguments.quick)


if __name__ == "__main__":
    main()
