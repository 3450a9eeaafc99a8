"""Print how many of a split's questions are answered, and the others."""

import argparse

from ...commands.ask.command import MODEL
from ...commands.ask.meaning import Embedder
from ...commands.ask.search import Index
from ...commands.ask.sections import all_sections
from . import questions_of, unanswered

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=["tuning", "held_out"])
    split = parser.parse_args().split
    for name, embed in (("With the model", Embedder(MODEL)), ("Without", None)):
        missed, count = unanswered(Index(all_sections(), embed), split), len(questions_of(split))
        print(f"{name}: {count - len(missed)} of {count}.", *missed, sep="\n  ")
