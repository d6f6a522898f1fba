"""How much of an evaluation's text a calibration sample has seen, in runs of 13 tokens."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.files import read_json
from stages.reporting.columns import Column
from stages.reporting.figures import Figure
from stages.reporting.formatting import printable, setting
from stages.windows.grams import GRAM, gram_hashes, sample_grams


@dataclass(frozen=True, order=True)
class Overlap:
    sample: str
    evaluation: str
    of_evaluation: float  # the share of the evaluation's 13-grams that the sample holds
    of_sample: float  # and the reverse

    def __str__(self) -> str:
        return (
            f"The calibration sample {self.sample} holds {_percent(self.of_evaluation)} of the {GRAM}-grams of "
            f"{self.evaluation}, which make up {_percent(self.of_sample)} of its own. "
            "A model calibrated on it has seen that much of the evaluation text."
        )


def overlaps(columns: list[Column], samples: list[Path]) -> list[Overlap]:
    """Every sample and column that share a 13-gram. Ids compare only under one tokenizer."""
    by_tokenizer = [{figure.definition.model.tokenizer: figure for figure in column.figures} for column in columns]
    scored: dict[Figure, np.ndarray] = {}
    found = set()
    for folder in samples:
        definition = read_json(folder / "manifest.json")["counts"]["definition"]
        tokenizer = definition["tokenizer"]
        pairs = zip(columns, by_tokenizer, strict=True)
        matches = [(column, figures[tokenizer]) for column, figures in pairs if tokenizer in figures]
        if not matches:
            continue
        drawn = sample_grams(np.load(folder / "input_ids.npy"))
        settings = ", ".join(setting(key, definition[key]) for key in ("nsamples", "seqlen", "seed"))
        for column, figure in matches:
            if figure not in scored:
                scored[figure] = _scored_grams(figure)
            if share := _share(scored[figure], drawn):
                sample = f"{printable(definition['dataset'])} ({settings})"
                found.add(Overlap(sample, column.title, share, _share(drawn, scored[figure])))
    return sorted(found)


def _scored_grams(figure: Figure) -> np.ndarray:
    """Sorted hashes of the scored 13-grams. None spans a place where the plan skips tokens."""
    plan = figure.plan
    skips = np.r_[False, (plan.start + plan.score_from)[1:] != (plan.start + plan.length)[:-1]]
    run = np.repeat(np.cumsum(skips), plan.scored)
    hashes = gram_hashes(figure.array("targets"))
    return np.sort(hashes[run[: len(hashes)] == run[GRAM - 1 :]])


def _share(grams: np.ndarray, among: np.ndarray) -> float:
    if len(grams) == 0 or len(among) == 0:
        return 0.0
    return float(np.mean(among.take(np.searchsorted(among, grams), mode="clip") == grams))


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share >= 1e-4 else "under 0.01%"
