"""A pruning script in the style of the papers' repositories. `data` stands for the repository's own lib/data.py."""

import argparse

import torch
from data import eval_ppl, get_loaders
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser()
parser.add_argument("model")
args = parser.parse_args()
model = AutoModelForCausalLM.from_pretrained(args.model).eval()
model.seqlen = model.config.max_position_embeddings
model.config.use_cache = False
tokenizer = AutoTokenizer.from_pretrained(args.model, use_fast=False)
print(f"dense {eval_ppl(args, model, tokenizer, torch.device('cpu')):.2f}")

samples, _ = get_loaders("wikitext2", nsamples=8, seed=0, seqlen=model.seqlen, tokenizer=tokenizer)
layers, hidden, options = model.model.layers, [], {}


class Catcher(nn.Module):
    def forward(self, states, **given):
        hidden.append(states)
        options.update(attention_mask=given["attention_mask"], position_ids=given["position_ids"])
        raise ValueError


with torch.no_grad():
    first, layers[0] = layers[0], Catcher()
    for inputs, _ in samples:
        try:
            model(inputs)
        except ValueError:
            continue
    layers[0] = first

    for layer in layers:
        squares = {linear: 0 for linear in layer.modules() if isinstance(linear, nn.Linear)}

        def add(linear, inputs, _, squares=squares):
            squares[linear] += inputs[0].square().sum((0, 1))

        hooks = [linear.register_forward_hook(add) for linear in squares]
        for states in hidden:
            layer(states, **options)
        for hook, (linear, total) in zip(hooks, squares.items(), strict=True):
            hook.remove()
            importance = linear.weight.abs() * total.sqrt()
            linear.weight[importance <= importance.median(1, keepdim=True).values] = 0
        hidden = [layer(states, **options)[0] for states in hidden]

print(f"pruned {eval_ppl(args, model, tokenizer, torch.device('cpu')):.2f}")
print("kept", [int(layer.mlp.up_proj.weight.nonzero().sum()) for layer in layers])
