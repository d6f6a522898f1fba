"""What a stage is given besides its inputs, and the small JSON records that it writes for later stages."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from typing_extensions import Self

from stages.store.segment_cache import SegmentCache
from stages.store.unpacked import UnpackedCopies
from stages.util import segments
from stages.util.executor import Executor
from stages.util.files import digest_of, json_bytes, read_json

Counts = dict[str, Any]  # what a manifest says that its stage handled

DOCUMENT_FILES = ("values.npy", "offsets.npy", "rows.jsonl*", segments.INDEX, f"{segments.FOLDER}/*")


@dataclass(frozen=True)
class JsonRecord:
    FILE: ClassVar[str] = "data/facts.json"

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**read_json(folder / cls.FILE))

    def save(self, folder: Path) -> Counts:
        """Write the record into a stage's folder, and return its fields for the manifest."""
        (folder / self.FILE).parent.mkdir(parents=True, exist_ok=True)
        (folder / self.FILE).write_bytes(json_bytes(asdict(self)))
        return asdict(self)


@dataclass(frozen=True)
class TextFacts(JsonRecord):
    chat: bool  # whether the rows are conversations
    ids: bool = False  # whether they are ids, each written as a decimal number and a space
    masked: bool = False  # whether some of those ids are not scored
    choices: bool = False  # whether the rows are multiple-choice questions


@dataclass(frozen=True)
class TokenFacts(JsonRecord):
    vocab_size: int
    deferred: bool = False  # the values are still text, and a document is tokenized only when it is drawn
    encoder: dict[str, bool] | None = None  # the options with which that is done
    drops_repeats: bool = False  # whether it then takes out a BOS or EOS that the text has already
    seqlen: int = 0  # this and the rest are set by the chunk stage
    bos: str = "tokenizer"  # where the train branch has a BOS
    bos_id: int | None = None
    has_choices: bool = False  # neighbouring windows then start alike


@dataclass(frozen=True)
class MixtureFacts(JsonRecord):
    FILE: ClassVar[str] = "data/mixture.json"

    seed: int
    sources: list[dict[str, Any]]  # each one's `name`, the `windows` and `tokens` that it gives, and its `repeats`

    @staticmethod
    def source(folder: Path, index: int) -> Path:
        """Where the `data/` of a source's chunks lies."""
        return folder / "data/sources" / str(index)


@dataclass(frozen=True)
class ScoreFacts(JsonRecord):
    """The fields of each model's `RunFacts`."""

    model: dict[str, Any]
    reference: dict[str, Any] | None

    @property
    def notes(self) -> list[str]:
        return [f"About the {who}: {note}" for who, facts in vars(self).items() if facts for note in facts["notes"]]


@dataclass(frozen=True)
class Provenance(JsonRecord):
    """What a reader should know about the data. It lies outside `data/`, so a change to it never reruns a model."""

    FILE: ClassVar[str] = "provenance.json"

    canonical: bool
    notes: list[str]  # warnings for the user
    empty_rows: int
    null_rows: int
    chat: bool = False
    head_only: bool = False  # only the start of the text is used, so its windows are no random sample
    rows_digest: str | None = None  # a mixture has each source's, with spaces between
    text: str | None = None  # a digest of the documents
    documents: int | None = None
    bytes: int | None = None
    encoding: str | None = None
    tokenizer: str | None = None  # its digest
    tokens: int | None = None
    special_tokens_in_text: dict[str, int] = field(default_factory=dict)
    eos_id: int | None = None  # the token that was put after each document, if any was
    skipped: int = 0  # documents or chunks that were too short for a sample
    shots: int | None = None  # the solved examples before each question of a task, if it has any
    scored: dict[str, str] | None = None  # for each source of a mixture: `replies`, or `text` for all of it

    @classmethod
    def combined(cls, sources: list["Provenance"]) -> "Provenance":
        """The provenance of a mixture of these sources."""
        return cls(
            canonical=all(source.canonical for source in sources),
            notes=[note for source in sources for note in source.notes],
            empty_rows=sum(source.empty_rows for source in sources),
            null_rows=sum(source.null_rows for source in sources),
            head_only=any(source.head_only for source in sources),
            rows_digest=" ".join(filter(None, (source.rows_digest for source in sources))),
            text=digest_of([source.text for source in sources])[:12],
            tokenizer=sources[0].tokenizer,
            eos_id=sources[0].eos_id,
            skipped=sum(source.skipped for source in sources),
        )

    def for_definition(self) -> dict[str, Any]:
        """The part of a definition that is known only once the data has been read."""
        return {"text": self.text, "tokenizer": self.tokenizer, "canonical": self.canonical}


@dataclass(frozen=True)
class Runtime:
    executor: Executor
    device: str | None
    batch_size: int | None
    max_memory: int | None
    gpu_layers: int | None
    cpu_moe: int | None
    link: Callable[[Path, Path], None]  # a hard link where possible, and otherwise a copy
    md5: Callable[[Path], str]  # of a finished file; the cache reuses it
    remember_md5: Callable[[Path, str], None]  # of a file that was hashed as it was written
    unpacked: UnpackedCopies
    segments: SegmentCache
    title: str = ""  # for the progress bar

    def link_all(self, source: Path, target: Path) -> None:
        """Put an input's documents into the output unchanged. The cache then stores them once."""
        for pattern in DOCUMENT_FILES:
            for path in source.glob(pattern):
                self.link(path, target / path.relative_to(source))
