"""How much of an evaluation's text a calibration sample or a training corpus holds, in runs of 13 tokens."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stages.result.result import Result
from stages.result.store import ResultStore, rows_key
from stages.store import notes
from stages.store.outputs import open_output
from stages.util.files import digest_of, hash_file, read_json, write_atomically
from stages.windows.grams import GRAM, gram_hashes, is_varied
from stages.windows.samplers import PADDING

MIN_SHARE = 0.01  # of either side's 13-grams; stock phrases give unrelated texts less


class Sample(NamedTuple):
    md5: str  # of its ids
    ids: Path
    definition: dict[str, Any]

    @classmethod
    def of_folder(cls, folder: Path) -> "Sample":
        definition = read_json(folder / "manifest.json")["counts"]["definition"]
        return cls(hash_file(folder / "input_ids.npy"), folder / "input_ids.npy", definition)


def record_overlaps(store: ResultStore, results: list[Result]) -> None:
    """Compare these results' texts with every sample in the cache. What is found outlasts the sample."""
    checked = store.caches[-1].state / "overlaps"

    def is_new(text: str, sample: Sample) -> bool:
        return not (checked / f"{text}.{sample.md5}").exists()

    for text, sample, overlap in overlaps(results, _cached_samples(store), is_new):
        with suppress(OSError):
            if overlap:
                store.add_overlap(text, sample.md5, overlap)
            write_atomically(checked / f"{text}.{sample.md5}", b"")


def record_corpus_overlap(store: ResultStore, finding: dict[str, Any]) -> None:
    """Keep what the overlap stage found, as a note for every result on that text, unless it is only stock phrases."""
    if finding["of_text"] >= MIN_SHARE or finding["passages"] or finding.get("questions_found"):
        store.add_overlap(rows_key(finding["text_digest"]), digest_of(finding)[:32], finding)


def with_overlaps(results: list[Result], samples: Iterable[Sample]) -> list[Result]:
    """Copies of the results that also know their overlaps with these samples."""
    found = [(text, overlap) for text, _, overlap in overlaps(results, samples) if overlap]
    return [with_more_overlaps(result, [one for text, one in found if text == result.text_key]) for result in results]


def with_more_overlaps(result: Result, more: list[dict[str, Any]]) -> Result:
    new = [overlap for overlap in more if overlap not in result.overlaps]
    return replace(result, overlaps=result.overlaps + new) if new else result


def overlaps(
    results: list[Result], samples: Iterable[Sample], is_wanted: Any = lambda *_: True
) -> Iterator[tuple[str, Sample, dict[str, Any] | None]]:
    """For each scored text and each sample with its tokenizer: the text's key, the sample, and any overlap."""
    texts = {result.text_key: result for result in results}
    scored: dict[str, np.ndarray] = {}
    for sample in samples:
        alike = [text for text, one in texts.items() if one.settings.get("tokenizer") == sample.definition["tokenizer"]]
        if not (alike := [text for text in alike if is_wanted(text, sample)]):
            continue
        ids = np.load(sample.ids)
        drawn = np.sort(gram_hashes(ids)[is_varied(ids) & (ids[:, GRAM - 1 :] != PADDING)])
        settings = ", ".join(f"{key}={sample.definition[key]}" for key in ("nsamples", "seqlen", "seed"))
        for text in alike:
            if text not in scored:
                scored[text] = _scored_grams(texts[text])
            shares = {"of_text": _share(scored[text], drawn), "of_sample": _share(drawn, scored[text])}
            overlap = {"sample": f"{sample.definition['dataset']} ({settings})"} | shares
            yield text, sample, overlap if max(shares.values()) >= MIN_SHARE else None


def _cached_samples(store: ResultStore) -> Iterator[Sample]:
    for cache in store.caches:
        commands = notes.commands(cache)
        names = [name for name, command in commands.items() if command.startswith("python -m stages.sample ")]
        for output in (open_output(cache, record) for record in notes.records_named(cache, names)):
            if output and "definition" in output.counts and cache.has(md5 := output.listing["input_ids.npy"]):
                yield Sample(md5, cache.path(md5), output.counts["definition"])


def _scored_grams(result: Result) -> np.ndarray:
    """Sorted hashes of the scored 13-grams. None spans a place where the plan skips tokens."""
    plan, targets = result.plan, result.array("targets")
    skips = np.r_[False, (plan.start + plan.score_from)[1:] != (plan.start + plan.length)[:-1]]
    run = np.repeat(np.cumsum(skips), plan.scored)
    hashes = gram_hashes(targets)
    return np.sort(hashes[(run[: len(hashes)] == run[GRAM - 1 :]) & is_varied(targets)])


def _share(grams: np.ndarray, among: np.ndarray) -> float:
    if len(grams) == 0 or len(among) == 0:
        return 0.0
    return float(np.mean(among.take(np.searchsorted(among, grams), mode="clip") == grams))
