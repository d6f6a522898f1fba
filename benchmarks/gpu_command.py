"""The whole command on a new checkpoint, beside the script that people paste. `benchmarks.gpu` runs this."""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.measure import command, interleaved, row

PASTED = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, text, seqlen, device = sys.argv[1], open(sys.argv[2]).read(), int(sys.argv[3]), sys.argv[4]
ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[0]
model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", device_map=device)
windows = ids[: len(ids) // seqlen * seqlen].view(-1, 1, seqlen).to(device)
with torch.no_grad():
    print(torch.stack([model(window, labels=window).loss for window in windows]).mean().item())
"""


def write_inputs(config, tokens, device, root):
    """A random model, a tokenizer with one token for each word, and a text of random words."""
    with device:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
            root / "model", max_shard_size="5GB"
        )
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(config.vocab_size)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(root / "model")
    ids = np.random.default_rng(0).integers(config.vocab_size, size=tokens)
    (root / "text.txt").write_text(" ".join(f"w{index}" for index in ids))
    torch.cuda.empty_cache()


def whole_command(config, count, seqlen, device, max_memory, rounds=3):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_inputs(config, count * seqlen, device, root)
        model, text = root / "model", root / "text.txt"
        settings = [f"model={model}", "dataset=files", f"dataset.path={text}", f"seqlen={seqlen}", f"device={device}"]

        def from_an_empty_cache(*more):
            shutil.rmtree(root / "home", ignore_errors=True)
            words = [sys.executable, "-m", "stages.evaluate", "--json", "dtype=bfloat16", *settings, *more]
            return command(words, LMSTAGES_HOME=root / "home")

        pasted = partial(command, [sys.executable, "-c", PASTED, model, text, seqlen, device])
        by_layer = partial(from_an_empty_cache, f"max_memory={max_memory}")
        ours, theirs, layered = interleaved(from_an_empty_cache, pasted, by_layer, rounds=rounds)
    losses = [json.loads(cost.output.splitlines()[0])["loss"] for cost in (ours, layered)]
    np.testing.assert_allclose(losses, float(theirs.output), rtol=0, atol=5e-3)
    row(f"`evaluate` on a new checkpoint, {count} windows of {seqlen}, empty cache", "a pasted script", ours, theirs, 1)
    row(f"The same with max_memory={max_memory}", "the resident model", layered, ours, round(1 / 1.3, 2))
