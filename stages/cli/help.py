"""What each command does, two examples of it, and the keys that most people need with it."""

import textwrap
from typing import NamedTuple

WIDTH = 80
_TEXT = ("dataset", "dataset.path", "model")


class Command(NamedTuple):
    module: str  # in stages.cli, with `add_arguments(parser, name)`
    summary: str
    examples: tuple[str, ...]
    keys: tuple[str, ...] = ()
    evaluates: bool = False  # it reads only the text to evaluate on
    takes_models: bool = False  # by position


MAIN_COMMANDS = {
    "evaluate": Command(
        "evaluate",
        "Score models: perplexity, KL divergence and task accuracy",
        ("openai-community/gpt2 dataset=wikitext2", "*.gguf reference=original/ dataset=wikitext2,piqa"),
        ("reference", "dataset", "dataset.path", "protocol", "seqlen", "budget"),
        evaluates=True,
        takes_models=True,
    ),
    "sample": Command(
        "stage",
        "Draw calibration samples, as input_ids.npy and samples.pt",
        ("dataset=c4 model=openai-community/gpt2 --out samples", "dataset.path=notes/ nsamples=32 seed=0,1,2"),
        (*_TEXT, "nsamples", "seqlen", "seed", "recipe"),
    ),
    "report": Command(
        "report",
        "Write a paper's table, a model card, charts and a web page",
        ("results/* --out table", "--metrics perplexity --x tags.bits --series tags.method"),
        evaluates=True,
    ),
    "results": Command(
        "results", "List, rename, remove and restore results", ("--where dataset=wikitext2", "rename w4 Ours")
    ),
    "compare": Command(
        "compare",
        "Test whether two results really differ",
        ("w4-gptq w4-awq", "results/change results/main --require 'kl_difference_low<=0'"),
    ),
    "sensitivity": Command(
        "stage",
        "Estimate which tensors of a model lose the quality",
        ("Q4_0.gguf reference=original/ budget=4096", "w4/ reference=original/ dataset=c4 seqlen=512 budget=4096"),
        ("reference", "dataset", "dataset.path", "protocol", "seqlen", "budget"),
        evaluates=True,
        takes_models=True,
    ),
    "imatrix": Command(
        "stage",
        "Write an importance matrix for llama-quantize",
        ("original/ dataset=prompts --out imatrix", "original/ dataset.path=notes/ seqlen=512 weighting=false"),
        ("dataset", "dataset.path", "nsamples", "seqlen", "weighting"),
        takes_models=True,
    ),
    "allocate": Command(
        "allocate",
        "Choose each tensor's type for the best file of a given size",
        ("BF16.gguf reference=original/ target_size=Q4_K_M", "mlx reference=original/ target_size=4.25bpw"),
        ("reference", "target_size", "types", "dataset", "dataset.path", "nsamples", "seqlen"),
        takes_models=True,
    ),
    "overlap": Command(
        "stage",
        "Find the files and rows of a corpus that hold test text",
        ("dataset.path=corpus/ eval_dataset=wikitext2,piqa", "dataset.path=corpus/ model=my-model/ --out overlap"),
        ("dataset.path", "eval_dataset", "model", "protocol"),
    ),
    "export": Command(
        "export",
        "Write a reference as one file, or samples or tokens for other tools",
        ("reference original.safetensors reference=original/", "megatron corpus dataset.path=notes/ --append-eod"),
        (*_TEXT, "reference", "seqlen"),
    ),
    "init": Command("init", "Make a DVC project of your own, to share with a team", ("project", "paper --study")),
    "cache": Command("cache", "List, verify, clean, push and pull the cache", ("push", "clean --older-than 7")),
}
STAGE_COMMANDS = {
    "tokenizer": Command(
        "stage",
        "Save a model's tokenizer in the form that later stages use",
        ("model=openai-community/gpt2", "model=my-llama/ slow_tokenizer=true"),
        ("model", "revision", "slow_tokenizer"),
    ),
    "download": Command(
        "stage",
        "Fetch or open a dataset, and fetch the tokenizer",
        ("dataset=c4", "--weights dataset=wikitext2 model=openai-community/gpt2"),
        (*_TEXT, "dataset.text_field", "role"),
    ),
    "detokenize": Command(
        "stage",
        "Make documents of a dataset's rows",
        ("dataset=wikitext2 protocol=lm_eval role=eval", "dataset.path=chats.jsonl model=my-chat-model/"),
        (*_TEXT, "dataset.documents", "role"),
    ),
    "tokenize": Command(
        "stage",
        "Turn the documents into one flat array of ids",
        ("dataset=wikitext2 role=train", "dataset.path=notes/ dataset.documents=rows"),
        (*_TEXT, "role", "workers"),
    ),
    "replies": Command(
        "stage",
        "Have a model answer prompts, under replies=sampled",
        ("dataset.path=prompts/ model=chat/ replies=sampled", "dataset=ultrachat model=chat/ replies=sampled limit=64"),
        (*_TEXT, "reference", "reply_tokens", "role"),
    ),
    "chunk": Command(
        "stage",
        "Cut the ids into windows, for training or for evaluation",
        ("dataset.path=notes/ seqlen=1024 role=train", "dataset=wikitext2 protocol=sliding role=eval"),
        (*_TEXT, "seqlen", "stride", "role"),
    ),
    "reference": Command(
        "stage",
        "Run a reference once, for models to be compared with",
        ("reference=openai-community/gpt2", "model=original/ reference=original/ dataset=wikitext2"),
        ("reference", *_TEXT, "protocol", "seqlen"),
        evaluates=True,
    ),
    "score": Command(
        "stage",
        "Run a model, and keep the loss of each token",
        ("openai-community/gpt2 dataset=wikitext2", "w4/ reference=original/ budget=4096"),
        ("reference", "dataset", "protocol", "seqlen", "budget"),
        evaluates=True,
        takes_models=True,
    ),
}
COMMANDS = MAIN_COMMANDS | STAGE_COMMANDS
COMMANDS["configure"] = Command("dvc", "The first stage of `dvc repro`: write each stage's settings file", ())

# A short line and the default of each key that a command's short help shows.
_SHORT_HELP = {
    "model": ("A hub id, a folder or a GGUF file", "openai-community/gpt2"),
    "revision": ("A branch, tag or commit of the model", "main"),
    "reference": ("The original model, for KL divergence", "none"),
    "dataset": ("wikitext2, prompts, c4, ptb, piqa, ...", "pydocs"),
    "eval_dataset": ("The text or task to look for", "the dataset's test split"),
    "dataset.path": ("Your own file, folder or glob", "none"),
    "dataset.text_field": ("The field that holds the text", "text"),
    "dataset.documents": ("joined, rows, articles or file", "joined"),
    "protocol": ("gptq, sliding, lm_eval, llama_cpp, chat, ...", "gptq"),
    "seqlen": ("Tokens in a window", "2048, or the model's context if less"),
    "reply_tokens": ("The most tokens in a reply", "512"),
    "stride": ("Tokens from one window's start to the next", "seqlen"),
    "budget": ("Score about this many tokens", "the whole text"),
    "nsamples": ("The number of samples", "128"),
    "seed": ("The seed of the draw", "0"),
    "recipe": ("A paper's settings: gptq, wanda, awq, ...", "none"),
    "slow_tokenizer": ("The ids of use_fast=False under transformers 4", "false"),
    "weighting": ("Weight each token by its gradient", "true"),
    "target_size": ("As 4.5GB, 4.25bpw or Q4_K_M; several make several files", "none"),
    "types": ("The types to choose from, as Q4_K,Q5_K,Q6_K", "all"),
    "role": ("The branch to make: train or eval", "both"),
    "workers": ("Tokenizing threads", "all cores"),
}


def overview() -> str:
    lines = ["Calibration samples and comparable perplexities for language models.", ""]
    lines.append("usage: lmstages COMMAND [key=value ...]")
    for title, commands in (("commands", MAIN_COMMANDS), ("single stages, which the commands run", STAGE_COMMANDS)):
        lines += ["", f"{title}:", *(f"  {name:<13}{command.summary}" for name, command in commands.items())]
    return "\n".join([*lines, "", "`lmstages COMMAND --help` has examples. `lmstages --version` prints the version."])


def examples_and_keys(name: str) -> str:
    command = COMMANDS[name]
    lines = [f"{command.summary}.", "", "examples:", *(f"  lmstages {name} {words}" for words in command.examples)]
    if command.keys:
        width = max(map(len, command.keys)) + 2
        lines += ["", "keys, as key=value:"]
        lines += [f"  {key:<{width}}{_SHORT_HELP[key][0]} [{_SHORT_HELP[key][1]}]" for key in command.keys]
    return "\n".join(lines)


def all_keys() -> str:
    """Every key with its default and its choices, in groups."""
    from stages.config.compose import Conf
    from stages.config.overrides import to_word
    from stages.config.schema import GROUPS, KEYS
    from stages.store.home import Home
    from stages.util.keys import Kind

    conf, groups = Conf.read(Home.find().conf), dict[str, list[str]]()
    by_kind = {Kind.LABEL: "labels of a result", Kind.RUNNING: "ways of running, which change no result"}
    by_role = {None: "the text, the model and its tokenizer", "train": "calibration and training", "eval": "evaluation"}
    by_prefix = {"dataset": "keys of a dataset, which also exist under eval_dataset.", "protocol": "keys of a protocol"}
    for name, key in KEYS.items():
        if name.startswith("eval_dataset."):
            continue
        title = by_prefix.get(name.rpartition(".")[0]) or by_kind.get(key.rules.kind) or by_role[key.rules.role]
        choices = conf.options(name) if name in (*GROUPS, "recipe") else key.rules.choices
        text = key.rules.help + (f". One of {', '.join(choices)}" if choices else "")
        has_default = isinstance(key.default, str | int | float)
        heading = f"  {to_word(name, key.default) if has_default else name}"
        lines = textwrap.wrap(text, WIDTH, initial_indent=" " * 26, subsequent_indent=" " * 26)
        lines[:1] = [heading + lines[0][len(heading) :]] if len(heading) < 25 else [heading, lines[0]]
        groups.setdefault(title, []).extend(lines)
    titles = [*by_role.values(), *by_kind.values(), *by_prefix.values()]
    return "\n\n".join("\n".join([f"{title}:", *groups[title]]) for title in titles)
