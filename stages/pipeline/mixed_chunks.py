"""The chunks of a mixture: links to its sources' chunks, and how many windows it takes of each."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stages.messages import printable
from stages.pipeline.records import Counts, MixtureFacts, Provenance, Runtime, TokenFacts
from stages.windows import mixture
from stages.windows.chunkers import open_plan
from stages.windows.samplers import shares


@dataclass(frozen=True)
class Mixture:
    names: list[str]
    weights: list[float]
    tokens: int | None  # of one epoch; None for as many as the sources have together
    seed: int


def write(settings: Mixture, folders: list[Path], out: Path, runtime: Runtime) -> Counts:
    """Samples are drawn from the sources themselves, so a source that cannot be trained on is only recorded."""
    counts = TokenFacts.load(folders[0]).save(out) | Provenance.combined(list(map(Provenance.load, folders))).save(out)
    deferred = [name for name, folder in zip(settings.names, folders, strict=True) if TokenFacts.load(folder).deferred]
    if deferred:
        advice = f"Add defer:false to its entry, as in 'dataset.sources=[{{name:{deferred[0]},defer:false}},...]'."
        return counts | {"unusable": f"{deferred[0]} is tokenized only as it is drawn from. {advice}"}
    tokens = [open_plan(folder / "data").scored for folder in folders]
    if empty := [name for name, each in zip(settings.names, tokens, strict=True) if not each.sum()]:
        return counts | {"unusable": f"{empty[0]} is too short for one chunk. Lower seqlen, or leave it out."}

    wanted = shares(settings.weights, settings.tokens or sum(int(each.sum()) for each in tokens))
    sources: list[Counts] = []
    for index, (name, folder, each) in enumerate(zip(settings.names, folders, tokens, strict=True)):
        windows, taken = mixture.count_windows(each, wanted[index], settings.seed, index)
        sources.append({"name": name, "windows": windows, "tokens": taken, "repeats": taken / int(each.sum())})
        for path in (path for path in (folder / "data").rglob("*") if path.is_file()):
            runtime.link(path, MixtureFacts.source(out, index) / path.relative_to(folder / "data"))
    totals = {name: sum(source[name] for source in sources) for name in ("windows", "tokens")}
    mixture.check_size(totals["windows"])
    return counts | totals | MixtureFacts(settings.seed, sources).save(out)


def summary(counts: Counts) -> Iterator[str]:
    if "unusable" in counts:
        yield f"This mixture cannot be trained on: {printable(counts['unusable'])}"
    for source in counts.get("sources", []):
        share = source["tokens"] / max(counts["tokens"], 1)
        yield (
            f"{printable(source['name'])}: {share:.1%} of the tokens, {source['tokens']:,} in {source['windows']:,} "
            f"windows, which is {source['repeats']:.3g} times its text"
        )
