"""What surrounds the model, on a checkpoint of 4 GB: python -m benchmarks.checkpoints [--quick].

The weights are random, and in the system's file cache for both sides.
"""

import argparse
import hashlib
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


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tiny model, to see that it runs")
    config = LlamaConfig(vocab_size=50257, **TINY if parser.parse_args().quick else SIZES)
    model = AutoModelForCausalLM.from_config(config).eval()
    size = f"{4 * model.num_parameters() / 1e9:.1f} GB"
    reference_in_memory(model, size)
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, "model")
        model.save_pretrained(folder, max_shard_size="50GB")
        AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
        del model
        os.sync()
        whole_command(folder, Path(root, "home"), size)


if __name__ == "__main__":
    main()
