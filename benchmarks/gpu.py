"""The scorer on a GPU, beside a loop that batches: python -m benchmarks.gpu [--quick] [--device cuda:1].

It needs no network: weights and ids are random, which the time does not feel.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from benchmarks.gpu_command import whole_command
from benchmarks.limit import body_operations, head_operations, sustained_rate
from benchmarks.measure import Cost, interleaved, row, timed
from stages.models.memory import MemoryModel
from stages.scoring.scorer import score, write_reference
from stages.scoring.session import Job
from stages.util.executor import Executor
from stages.util.ragged import Ragged
from stages.windows.plan import Plan

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
LARGER = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False}
LLAMA_8B, LLAMA_7B = LLAMA_1B | LARGER, LLAMA_1B | LARGER | {"vocab_size": 32000}
LLAMA_TINY = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
BATCH = 8  # windows, in the batched loop


def random_windows(config, count, seqlen):
    return np.random.default_rng(0).integers(config.vocab_size, size=(count, seqlen))


def on_windows(function, model, windows, *arguments, **options):
    count, seqlen = windows.shape
    ids, plan = Ragged.of([windows.ravel()]), Plan.of(np.arange(count) * seqlen, seqlen)
    job = Job(ids, plan, seqlen, model.config.vocab_size, **options)
    return function(MemoryModel(model), job, Executor(), *arguments)


def scorer(model, windows, **options):
    nll = on_windows(score, model, windows, **options).arrays["nll"]
    return nll.reshape(len(windows), -1).mean(1, dtype=np.float64)


def plain_loop(model, windows, batch=1):
    batches = torch.from_numpy(windows).to(model.device).split(batch)
    return torch.stack([model(ids, labels=ids, use_cache=False).loss for ids in batches]).cpu().numpy()


def body(model, windows):
    batches = torch.from_numpy(windows).to(model.device).split(BATCH)
    return sum(model.base_model(ids, use_cache=False)[0][0, 0, 0] for ids in batches).item()


def parity(config, seqlen, device):
    model, windows = AutoModelForCausalLM.from_config(config).eval(), random_windows(config, 4, seqlen)
    expected = plain_loop(model, windows)
    difference = np.abs(scorer(model.to(device), windows) - expected).max()
    print(f"float32 on {device} against the plain loop on the CPU: a window's NLL differs by at most {difference:.1e}")
    if not difference <= 2e-4:
        raise SystemExit("That is more than 2e-4.")


def cost(device, work):
    if device.type != "cuda":
        return timed(work)
    torch.cuda.reset_peak_memory_stats(device)
    weights = torch.cuda.memory_allocated(device)
    seconds = timed(work).seconds  # every side ends by reading its results, which waits for the GPU
    return Cost(seconds, (torch.cuda.max_memory_allocated(device) - weights) / 2**20)


def speed(name, config, count, seqlen, device, limit, aim, wanted_share=None):
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    windows = random_windows(config, count, seqlen)
    # This warms both up. In bfloat16, another batch size means other kernels and other rounding.
    np.testing.assert_allclose(scorer(model, windows), plain_loop(model, windows), rtol=0, atol=5e-3)
    with tempfile.TemporaryDirectory() as folder:
        sides = (
            partial(scorer, model, windows),
            partial(plain_loop, model, windows),
            partial(plain_loop, model, windows, BATCH),
            partial(body, model, windows),
            partial(on_windows, write_reference, model, windows, Path(folder)),
            partial(scorer, model, windows, reference=Path(folder)),
        )
        ours, plain, batched, body_alone, writing, with_kl = interleaved(
            *(partial(cost, device, side) for side in sides)
        )
    head = head_operations(model, windows.size)
    whole = body_operations(model, [seqlen] * count) + head
    work = f"{name}, bfloat16, {count} windows of {seqlen}"
    share = f"{whole / ours.seconds / limit:.0%} of the limit" + (f" (aim: {wanted_share:.0%})" if wanted_share else "")
    row(work, "the plain transformers loop", ours, plain, aim, share)
    row("The same", f"that loop, {BATCH} windows at a time", ours, batched, 1)
    row("Writing a reference", "the body alone", writing, body_alone, round(1 / 1.15, 2))
    allowed = Cost(ours.seconds + 1.5 * head / limit)
    row("Scoring with KL", "scoring, and 1.5 heads at the limit", with_kl, allowed, 1)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny models, to see that it runs")
    parser.add_argument("--device", type=torch.device, default="cuda")
    arguments = parser.parse_args()
    device, quick = arguments.device, arguments.quick
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("There is no CUDA GPU here. To try the script itself: --quick --device cpu")
    torch.manual_seed(0)
    limit = sustained_rate(torch.mm, *((256, 5) if quick else (8192, 600)), device=device, dtype=torch.bfloat16)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "No GPU"
    print(f"{hardware}: the limit, its sustained rate on matrix products, is {limit / 1e12:.3g} TFLOP/s")
    if quick:
        gpt2, llama = GPT2Config(n_embd=48, n_layer=2), LlamaConfig(**LLAMA_TINY)
        parity(gpt2, 32, device)
        speed("A tiny Llama", llama, 2, 32, device, limit, aim=1.3)
        whole_command(llama, 4, 32, device, "400kB")
        return
    parity(GPT2Config(), 1024, device)
    speed("GPT-2", GPT2Config(), 280, 1024, device, limit, aim=3)
    speed("Llama, 1B", LlamaConfig(**LLAMA_1B), 140, 2048, device, limit, aim=1.3, wanted_share=0.75)
    speed("Llama, 8B", LlamaConfig(**LLAMA_8B), 70, 2048, device, limit, aim=1, wanted_share=0.85)
    whole_command(LlamaConfig(**LLAMA_7B), 160, 2048, device, "6GB")


if __name__ == "__main__":
    main()
