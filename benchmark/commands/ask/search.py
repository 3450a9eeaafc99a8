"""Rank sections by meaning, by their words (BM25), and by the flags and messages that a question quotes."""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from .meaning import Embedder
from .sections import Section, plain

FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
COMMON = frozenset(
    "a an and any are as at be but by can could do does for from get has have how i if in is it its me my not of on "
    "or s so t that the there this to want was we what when where which who why will with would you your".split()
)
WORDS_WEIGHT, SUMMARY_WEIGHT = 0.25, 0.3
"""Beside the cosine of a section's nearest passage: its BM25 over the best one's, and the cosine of its mean."""
LEAST_COSINE, LEAST_COVERAGE = 0.3, 0.3


def words_of(text: str) -> list[str]:
    """Without the commonest words and endings."""
    return [stem(word) for word in re.findall(r"[^\W_]+", text.lower()) if word not in COMMON]


@functools.cache
def stem(word: str) -> str:
    return re.sub(r"(?<=\w{3})(ing|ed|es|e|s)$", "", word.replace("iz", "is"))


def flags_in(text: str) -> list[str]:
    """In one spelling, and without a switch's `no-`."""
    return [flag.replace("_", "-").rstrip("-").replace("--no-", "--") for flag in FLAG.findall(text)]


def quotes(question: str, message: str) -> bool:
    """An ellipsis in the manual's message stands for anything."""
    pieces = [piece.strip() for piece in message.lower().split("…")]
    return len(" ".join(pieces).split()) >= 3 and all(piece in question for piece in pieces)


class Index:
    def __init__(self, sections: Sequence[Section], embed: Embedder | None) -> None:
        self.sections, self.embed = sections, embed
        self.counts = [
            Counter(words_of(" ".join([each.title, *each.terms * 2, plain(each.text)]))) for each in sections
        ]
        self.sections_with = Counter(word for counts in self.counts for word in counts)
        if embed:
            texts = [each.passages for each in sections]
            self.starts = np.cumsum([0, *map(len, texts[:-1])])
            self.vectors = embed.cached([text for each in texts for text in each])
            sums = np.add.reduceat(self.vectors, self.starts)
            self.summaries = sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def by_words(self, question: str) -> tuple[np.ndarray, float]:
        """BM25, and the largest share of the question that one section has, where rare words count more."""
        lengths = np.array([counts.total() for counts in self.counts])
        saturation = 1.2 * (0.5 + 0.5 * lengths / lengths.mean())
        scores, covered, total = np.zeros(len(lengths)), np.zeros(len(lengths)), 1e-9
        for word in dict.fromkeys(words_of(question)):
            rarity = math.log((len(lengths) + 1) / (self.sections_with[word] + 0.5))
            found = np.array([counts[word] for counts in self.counts])
            scores += rarity * found / (found + saturation)
            covered += rarity * (found > 0)
            total += rarity
        return scores, covered.max() / total

    def by_quotation(self, question: str) -> np.ndarray:
        """More than any other evidence for a quoted message or a flag's own help, and a little for its mention."""
        flags, lowered, scores = set(flags_in(question)), " ".join(question.lower().split()), []
        for section in self.sections:
            message = any(quotes(lowered, span) for span in re.findall(r"`([^`\n]+)`", section.text))
            own = flags.intersection(flags_in(" ".join(section.flags)))
            scores.append(1.0 if message or own else 0.1 * bool(flags.intersection(flags_in(section.text))))
        return np.array(scores)

    def search(self, question: str) -> list[Section]:
        """The best first. None if nothing is near."""
        (words, coverage), quoted = self.by_words(question), self.by_quotation(question)
        scores, fits = quoted + WORDS_WEIGHT * words / max(words.max(), 1e-9), coverage >= LEAST_COVERAGE
        if self.embed:
            (vector,) = self.embed([question])
            nearest = np.maximum.reduceat(self.vectors @ vector, self.starts)
            scores += (1 - SUMMARY_WEIGHT) * nearest + SUMMARY_WEIGHT * self.summaries @ vector
            fits = nearest.max() >= LEAST_COSINE or coverage > 0.65
        if not (fits or quoted.any()):
            return []
        return [self.sections[index] for index in np.argsort(-scores, kind="stable") if scores[index] > 0]
