"""Tokenizes a corpus that is in segments, one segment at a time, so that an earlier output's ids can be reused."""

from collections import Counter
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from stages.pipeline.records import Counts, Runtime
from stages.store.segment_cache import Made, Task
from stages.tokens import given_ids
from stages.tokens.encoder import Encoder, write_shards
from stages.tokens.shards import find_cut, shards_between
from stages.tokens.tokenizer import Tokenizer
from stages.util.executor import Executor
from stages.util.ragged import Ragged
from stages.util.segments import Segments
from stages.util.spans import Spans
from stages.windows import specials

_TAIL = 1 << 12  # bytes at the end of a segment in which a cut is looked for

Stretch = tuple[Segments, int, int]  # some segments of a joined text, and the start and stop of a part of theirs


def write_segments(
    texts: Segments,
    tokenizer: Tokenizer,
    options: dict[str, bool],
    are_ids: bool,
    drops_repeats: bool,
    out: Path,
    runtime: Runtime,
) -> tuple[Segments, dict[str, int]]:
    """Write the ids, and count how often each special token was spelt in the text."""
    make, separator = partial(runtime.segments.make, "Tokenizing"), None if texts.separator is None else ""
    if are_ids:
        tasks = [Task([tokenizer.vocab_size, one.segments[0].md5], one, one.size) for one in texts.each()]
        made = make(partial(_write_given, tokenizer.vocab_size), tasks, runtime.executor)
        return runtime.segments.write(made, out, separator), {}

    encoder = tokenizer.encoder(workers=runtime.executor.workers, **options)
    if separator is None:
        tasks = [Task(one.segments[0].md5, (one, 0, one.size), one.size) for one in texts.each()]
    else:
        tasks = _stretches(texts, encoder)

    def write() -> list[Made]:
        how = [tokenizer.frozen.ids_key, options, drops_repeats, encoder.use_fast_engine]
        keyed = [task._replace(key=[how, task.key], has_parts=True) for task in tasks]
        encoder.expected_bytes = runtime.segments.missing_size(keyed)
        threads = 1 if runtime.executor.workers else encoder.max_threads  # `workers` counts the engine's threads
        return make(partial(_write_ids, encoder, drops_repeats), keyed, runtime.executor, max_threads=threads)

    made = encoder.with_fallback(write)
    return runtime.segments.write(made, out, separator), dict(sum((Counter(one.counts) for one in made), Counter()))


def _stretches(texts: Segments, encoder: Encoder) -> list[Task]:
    """Divide a joined text near the end of each segment, where a cut leaves the ids unchanged.

    A stretch's ids then depend on its own segment and on the one before. A file that is added at the end changes none.
    """
    starts, cutter, cuts = texts.starts.tolist(), encoder.cutter, [0]
    for index, segment in enumerate(texts.segments if cutter and cutter.can_cut else []):
        assert cutter
        alone = Segments(texts.data, [segment], texts.separator).documents()
        size = len(alone.values)
        if (cut := find_cut(alone, cutter, max(size - _TAIL, 0), size)) is not None:
            cuts.append(starts[index] + cut)
    tasks = []
    for start, stop in pairwise([*cuts, texts.size]):
        first = int(np.searchsorted(starts, start, "right")) - 1 if start else 0
        last = len(texts.segments) if stop == texts.size else int(np.searchsorted(starts, stop, "right"))
        some, bounds = texts.segments[first:last], (start - starts[first], stop - starts[first])
        key = [[segment.md5 for segment in some], texts.separator, bounds]
        tasks.append(Task(key, (Segments(texts.data, some, texts.separator), *bounds), stop - start))
    return tasks


def _write_ids(encoder: Encoder, drops_repeats: bool, task: Stretch, out: Path, executor: Executor) -> Counts:
    texts, start, stop = task
    documents = texts.documents()
    is_joined = texts.separator is not None
    shards = shards_between(documents, encoder.cutter, start, stop) if is_joined else encoder.shards(documents)
    in_text = write_shards(encoder, documents, shards, out, executor)
    if drops_repeats:
        before, after = encoder.added_ids()
        added = (before if start == 0 else [], after if stop == texts.size else [])
        specials.remove(specials.repeats(Ragged.open(out), *added), Spans(), out)
    return in_text


def _write_given(vocab_size: int, rows: Segments, out: Path, _: Executor) -> Counts:
    given_ids.write(rows.documents(), vocab_size, out)
    return {}
