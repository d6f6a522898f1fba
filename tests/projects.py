"""Small models, texts and projects, and commands run as a user runs them."""

import atexit
import csv
import io
import json
import os
import random
import re
import shlex
import subprocess
import sys
import tarfile
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from unittest.mock import patch

from stages.cli.main import main
from stages.util.files import folder_until_exit
from tests.forking.client import read_at_import

ROOT = Path(__file__).resolve().parents[1]
FREE_TEXT = ROOT / "tests/data/lighthouses.txt"
HUB_VARIABLES = ("HF_ENDPOINT", "HF_HUB_CACHE", "HF_HUB_OFFLINE")  # a test's own hub sets these
_AT_START = dict(os.environ)


def prose(words, seed=0):
    rng = random.Random(seed)
    vocabulary = ["".join(rng.choices("abcdefghij", k=rng.randint(1, 6))) for _ in range(300)]
    return " ".join(rng.choices(vocabulary, k=words))


def write_tokenizer(folder, seed=0):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=["<e>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([prose(2000, seed)], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<e>", eos_token="<e>")
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_model(folder, seed=0, tokenizer_seed=0, context=32):
    """A random GPT-2 and its tokenizer."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    sizes = {"vocab_size": 320, "n_positions": context, "n_embd": 16, "n_layer": 1, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    write_tokenizer(folder, tokenizer_seed)
    return folder


def write_custom_model(folder):
    """A GPT-2 whose own code, if it is trusted, halves the logits."""
    write_model(folder)
    (folder / "modeling_halved.py").write_text(
        "from transformers import GPT2LMHeadModel\n\n\n"
        "class Halved(GPT2LMHeadModel):\n"
        "    def forward(self, input_ids, **options):\n"
        "        return super().forward(input_ids, **options).logits / 2\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_halved.Halved"}
    (folder / "config.json").write_text(json.dumps(config))


def write_corpus(folder):
    folder.mkdir(parents=True)
    (folder / "train.txt").write_text(prose(1500, 1))
    (folder / "test.txt").write_text(prose(400, 2))
    return folder


def write_shards(folder, numbers, seed=0, rows=5, padding=0):
    """A file of JSON Lines for each number. `padding` is the bytes of a field that nothing reads."""
    Path(folder).mkdir(exist_ok=True)
    for number in numbers:
        texts = [prose(30, 1000 * (1 + number + 100 * seed) + row) for row in range(rows)]
        records = [{"text": text, "body": text[::-1], "padding": " " * (padding // rows)} for text in texts]
        Path(folder, f"{number:03}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def unpack_format(version, folder):
    """The `project` and `remote` that the release of this format wrote, and the `expected.json` of their content."""
    with tarfile.open(ROOT / f"tests/result/formats/format{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def environment(**variables):
    """The tests' own, with this Python first on PATH, as in an activated virtual environment."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    identity = {f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    packages = os.pathsep.join(filter(None, [str(ROOT), _AT_START.get("PYTHONPATH")]))  # which has the simulated GPU
    merged = os.environ | identity | {"PATH": path, "PYTHONPATH": packages} | variables
    return {name: str(value) for name, value in merged.items() if value is not None}


@cache
def forking_programs():
    """A folder with `python`, `dvc` and `lmstages`. Their commands are forked from a process that has the imports."""
    folder = folder_until_exit().path / "forking"
    folder.mkdir()
    usual = {name: value for name, value in environment().items() if name not in HUB_VARIABLES}
    usual |= {name: value for name, value in _AT_START.items() if name in HUB_VARIABLES}
    settings = {"python": sys.executable, "address": str(folder / "socket"), "variables": read_at_import(usual)}
    (folder / "settings.json").write_text(json.dumps(settings))
    client = shlex.join([sys.executable, "-SE", str(ROOT / "tests/forking/client.py"), str(folder / "settings.json")])
    for name, words in (("python", ""), ("dvc", "-m dvc"), ("lmstages", "-m stages")):
        (folder / name).write_text(f'#!/bin/sh\nexec {client} {words} "$@"\n')
        (folder / name).chmod(0o755)
    words = [sys.executable, ROOT / "tests/forking/server.py", settings["address"]]
    server = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=usual, cwd=folder)
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"listening\n"
    return folder


def start(*words, cwd=None, **variables):
    """`python` and `dvc` are forked, as are the stage commands that `dvc` runs. `sys.executable` is a new process."""
    options = {"cwd": cwd, "env": environment(**variables), "text": True, "start_new_session": True}
    if words[0] in ("python", "dvc"):
        options["env"]["PATH"] = os.pathsep.join([str(forking_programs()), options["env"]["PATH"]])
    return subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def finish(process, succeeds=True):
    stdout, stderr = process.communicate()
    assert (process.returncode == 0) == succeeds, stdout + stderr
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def shell(*words, succeeds=True, **options):
    return finish(start(*words, **options), succeeds)


def command(module, *words, **options):
    return shell("python", "-m", "stages", module, *words, **options)


def run_here(module, *words):
    """Run a command in this process, which has done the imports. Returns the last line of its output as a path."""
    printed = io.StringIO()
    with patch.object(sys, "argv", ["lmstages", module, *words]), redirect_stdout(printed), patch.dict(os.environ):
        main()
    print(printed.getvalue(), end="")
    return Path(printed.getvalue().rstrip().rpartition("\n")[2])


def perplexities(report):
    """The report's table: for each row, its perplexity in each column that it has one in."""
    with (report / "table.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    columns = [name for name in (rows[0] if rows else []) if name.endswith(", perplexity")]
    return {row["model"]: {name: float(row[name]) for name in columns if row[name]} for row in rows}


def commands_in(report):
    return [line for line in (report / "table.txt").read_text().splitlines() if "evaluate --defaults" in line]


def words_of(command):
    """The arguments of a printed command. Earlier releases started one with `python -m stages.evaluate`."""
    words = shlex.split(command)
    return words[words.index("--defaults") :]


def perplexity_in(evaluation):
    return json.loads((evaluation / "metrics.json").read_text())["perplexity"]


def ran(stderr):
    """The steps that were computed."""
    return re.findall(r"Running ([a-z@]+)$", stderr, re.MULTILINE)


def folder_of(done):
    return Path(done.stdout.splitlines()[-1])


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def damage(path):
    """Change one byte in place, leaving the size and the modification time."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[-2] ^= 1
    path.chmod(0o644)
    path.write_bytes(content)
    path.chmod(status.st_mode)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
