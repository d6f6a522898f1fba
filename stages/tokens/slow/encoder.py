"""Documents to the ids of a slow SentencePiece tokenizer."""

import re
from itertools import pairwise

import numpy as np

from stages.executor import Arrays
from stages.ragged import Ragged
from stages.tokens.encoder import FrozenEncoder
from stages.tokens.shards import Shard, shards
from stages.tokens.slow.model import SPACE_MARK
from stages.tokens.slow.rules import SlowRules, rules_of

WORTH_CUTTING = 1 << 15  # characters from which finding the distinct words saves time
_CANDIDATE = re.compile(rb"[0-9A-Za-z] ")


class SlowEncoder(FrozenEncoder):
    @property
    def rules(self) -> SlowRules:
        """Rules are cached by the process and not kept here, so that an encoder can be pickled."""
        return rules_of(self._backend_json)

    @property
    def can_cut(self) -> bool:
        """If not legacy, a stretch that starts with a space follows the unknown token, which must not merge with it."""
        rules = self.rules
        return rules.model.can_cut and (rules.legacy or bool(rules.model.ends_word[rules.unk_token.encode()[-1]]))

    def first(self, data: bytes, start: int, stop: int) -> int | None:
        """The first space after a letter or digit, where no piece and no added token spans the two or ends between."""
        added = "".join(f"{content} " for content in self.rules.added).encode()
        for match in _CANDIDATE.finditer(data, start - 1, stop):
            if self.rules.model.ends_word[match[0][0]] and match[0] not in added:
                return match.start() + 1
        return None

    def shards(self, documents: Ragged) -> list[Shard]:
        return list(shards(documents, self))

    def most_tokens(self, byte_lengths: np.ndarray) -> np.ndarray:
        """A token takes at least one byte, or is a space that was put before the text or after an added token."""
        if not self.rules.model.can_cut:
            return super().most_tokens(byte_lengths)
        factor = 2 if any(len(content.encode()) == 1 for content in self.rules.added) else 1
        return factor * np.asarray(byte_lengths, np.int64) + 1 + sum(map(len, self.added_ids()))

    def added_ids(self) -> tuple[list[int], list[int]]:
        return (self.rules.before, self.rules.after) if self._add_special_tokens else ([], [])

    def special_tokens(self) -> dict[int, str]:
        if self._specials_as_text:
            return {}
        return {token["id"]: token["content"] for token in self.rules.added_tokens if token["special"]}

    def encode_shard(self, documents: Ragged, shard: Shard) -> Arrays:
        rules, (before, after) = self.rules, self.added_ids()
        offsets = np.asarray(documents.offsets[shard.first : shard.last + 1]).tolist()
        data = documents.read(shard.start, shard.stop).tobytes()
        continues = shard.start > offsets[0]  # the first document began in an earlier shard
        edges = [shard.start, *offsets[1:]]
        if shard.stop > offsets[-1]:  # the last document goes on in the next shard
            edges.append(shard.stop)

        stretches: list[str] = []
        inserted: list[tuple[int, int]] = []  # the number of stretches before a token, and its id
        spelt: list[int] = []
        ends = []  # for each document that ends here, the numbers of stretches and of inserted tokens up to its end
        for index, (start, stop) in enumerate(pairwise(edges)):
            is_start = index > 0 or not continues
            text = data[start - shard.start : stop - shard.start].decode()
            texts, tokens = rules.split(text, is_start=is_start, specials_as_text=self._specials_as_text)
            if is_start:
                inserted += [(len(stretches), token) for token in before]
            inserted += enumerate(tokens, len(stretches) + 1)
            stretches += texts
            spelt += tokens
            if index < len(offsets) - 1:
                inserted += [(len(stretches), token) for token in after]
                ends.append((len(stretches), len(inserted)))

        encoded = self._encode_stretches(stretches, continues)
        places, token_ids = np.array(inserted, np.int64).reshape(-1, 2).T
        stretch_counts, token_counts = np.array(ends, np.int64).reshape(-1, 2).T
        specials = self.special_tokens()
        return {
            "ids": np.insert(encoded.values.astype(self.dtype), encoded.offsets[places], token_ids),
            "ends": encoded.offsets[stretch_counts] + token_counts,
            "specials": np.array([token for token in spelt if token in specials], self.dtype),
        }

    def _encode_stretches(self, stretches: list[str], continues: bool) -> Ragged:
        """With `continues`, the first stretch is the rest of one that was cut, and so gets no dummy prefix."""
        model = self.rules.model
        if self.can_cut and (continues or sum(map(len, stretches)) >= WORTH_CUTTING):
            texts = [f" {text}" if text and model.has_dummy_prefix else text for text in stretches]
            if continues:
                texts[0] = stretches[0]
            return model.encode_by_words(texts, self._workers)
        if self.rules.legacy:
            return model.encode(stretches, self._workers)

        # A model may strip a leading space. transformers prevents that by putting the unknown token's text in front.
        guard = self.rules.unk_token
        guards = [guard if text.startswith((" ", SPACE_MARK)) else "" for text in stretches]
        encoded = model.encode([start + text for start, text in zip(guards, stretches, strict=True)], self._workers)
        length = len(model.processor.encode(guard))
        return Ragged.of((encoded[index][length if start else 0 :] for index, start in enumerate(guards)), np.uint32)
