"""Documents in segments read as the same documents in one file do."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.corpus import groups
from stages.corpus.origins import Origins, as_runs
from stages.util.files import hash_file
from stages.util.ragged import RaggedWriter
from stages.util.segments import Segment, Segments, open_documents, pack

FILES = st.lists(st.lists(st.binary(max_size=6), min_size=1, max_size=4), min_size=1, max_size=4)


def write(data, files, separator=None):
    (data / "segments").mkdir()
    segments = []
    for rows in files:
        with RaggedWriter(data / "next", np.uint8) as writer:
            writer.write(np.frombuffer(b"".join(rows), np.uint8), np.cumsum(list(map(len, rows))))
        path = pack(data / "next")
        segments.append(Segment(hash_file(path), len(rows), sum(map(len, rows)), "|u1"))
        path.replace(data / segments[-1].name)
    Segments(data, segments, separator).save()
    return open_documents(data)


@given(files=FILES, separator=st.sampled_from([None, "", " ", "\n\n", "é…"]), data=st.data())
def test_every_slice_and_index_is_that_of_the_whole(tmp_path_factory, files, separator, data):
    documents, rows = write(tmp_path_factory.mktemp("data"), files, separator), sum(files, [])
    expected = rows if separator is None else [separator.encode().join(rows)]
    assert [documents[index].tobytes() for index in range(len(documents))] == expected
    whole = np.frombuffer(b"".join(expected), np.uint8)
    assert np.asarray(documents.values).tolist() == whole.tolist()
    for _ in range(10):
        where = data.draw(st.slices(len(whole)))
        assert documents.values[where].tolist() == whole[where].tolist()
    if len(whole):
        where = data.draw(st.lists(st.integers(-len(whole), len(whole) - 1), min_size=1, max_size=5))
        assert (documents.values[where].tolist(), documents.values[where[0]]) == (
            whole[where].tolist(),
            whole[where[0]],
        )
    with pytest.raises(IndexError):
        documents.values[len(whole)]


def test_the_values_compute_as_an_array_does(tmp_path):
    values = write(tmp_path, [[b"\1\2"], [b"\1", b"\5"]]).values
    assert (values == 1).tolist() == [True, False, True, False] and (values + 1).tolist() == [2, 3, 2, 6]
    assert (values.max(), values[values > 1].tolist(), list(values), values.nbytes) == (5, [2, 5], [1, 2, 1, 5], 4)


def test_numpy_alone_reads_a_segment(tmp_path):
    write(tmp_path, [[b"ab", b"", b"c"]])
    with next(tmp_path.glob("segments/*")).open("rb") as file:
        assert (np.load(file).tobytes(), np.load(file).tolist()) == (b"abc", [0, 2, 2, 3])


def test_a_new_small_file_changes_only_the_groups_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "GROUP_BYTES", 100)
    paths = [tmp_path / f"{number:03}.txt" for number in range(300)]
    for number, path in enumerate(paths):
        path.write_text(f"{number} " * (50 if number % 97 == 0 else 3))
    digests = {str(path): hash_file(path) for path in paths}
    whole = [group.contents for group in groups.of_local_files(digests)]
    assert 40 < len(whole) < 100 and [digest for group in whole for *_, digest in group] == list(digests.values())
    assert all(group.size <= 100 or len(group.contents) == 1 for group in groups.of_local_files(digests))
    for left_out in digests:
        fewer = groups.of_local_files({path: digest for path, digest in digests.items() if path != left_out})
        kept = [one.contents for one in fewer]
        assert sum(one.size for one in groups.of_local_files(digests) if one.contents not in kept) <= 400


@given(counts=st.lists(st.integers(0, 4), min_size=1, max_size=6), keeps_held=st.booleans(), data=st.data())
def test_a_stored_row_is_traced_to_its_file_and_number(counts, keeps_held, data):
    places = [(file, row) for file, count in enumerate(counts) for row in range(count)]
    held = [index for index in range(len(places)) if data.draw(st.booleans())]
    stored = [place for index, place in enumerate(places) if (index in held) == keeps_held]
    origins = Origins(as_runs(counts), held, keeps_held)
    assert list(zip(*origins.places(np.arange(len(stored))), strict=True)) == stored
    assert origins.stored_per_file.tolist() == [sum(file == one for one, _ in stored) for file in range(len(counts))]
