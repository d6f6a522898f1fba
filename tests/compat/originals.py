"""The original loaders, run as they are, and the rows that `datasets` would have given them."""

import gzip
import inspect
import json
import types
from functools import partial

from datasets import Dataset


def load(shared, name, data=None):
    """The module in a file whose first line is its name. With `data`, it reads its corpora from that folder."""
    module = types.ModuleType(name)
    source = (shared / "originals" / f"{name}.txt").read_text().split("\n", 1)[1]
    exec(compile(source, name, "exec"), module.__dict__)
    if data:
        module.load_dataset = partial(local_dataset, data)
    return module


def local_dataset(data, name, *_, split, data_files=None, **__):
    if name == "wikitext":
        return Dataset.from_dict({"text": wikitext_rows(data / f"wikitext-2-raw/wiki.{split}.raw")})
    if name == "ptb_text_only":
        lines = (data / f"ptb/ptb.{split[:5]}.txt").read_text("utf-8").splitlines()
        return Dataset.from_dict({"sentence": [line.strip() for line in lines]})
    files = [data / "c4" / data_files[split][3:]] if data_files else sorted(data.glob("redpajama/*"))
    return Dataset.from_dict({"text": [text for file in files for text in json_rows(file)]})


def wikitext_rows(path):
    with path.open(encoding="utf-8") as file:
        return [line if line.strip() else "" for line in file]


def json_rows(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        return [json.loads(line)["text"] for line in file]


def write_rows(path, texts, field="text"):
    path.write_text("".join(json.dumps({field: text}) + "\n" for text in texts))


def random_texts(rng, count):
    words = ["the", "cat", "'s", "@-@", ",", "(", ")", "naïve", "日本", "1999", "N", "\n", "."]
    return [" ".join(rng.choices(words, k=rng.choice([0, 1, rng.randrange(30)]))) for _ in range(count)]


def signature_faults(original, adapter):
    """The original's functions that the adapter lacks, or takes other positional parameters or defaults for."""

    def parameters(function):
        listed = inspect.signature(function).parameters.values()
        return [(each.name, each.default) for each in listed if each.kind is not each.KEYWORD_ONLY]

    own = {name: f for name, f in vars(original).items() if getattr(f, "__module__", None) == original.__name__}
    return [
        name
        for name in own
        if not hasattr(adapter, name) or parameters(getattr(adapter, name)) != parameters(own[name])
    ]
