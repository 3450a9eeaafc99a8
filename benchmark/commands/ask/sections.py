"""The manual and the flags' help, cut into sections that are short enough to quote."""

import importlib.util
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ... import cli
from .. import docstrings

INSTALLED = Path(cli.__file__).with_name("manual")
MANUAL = INSTALLED if (INSTALLED / "README.md").exists() else INSTALLED.parents[1] / "docs"
TOPICS, SECTION_LENGTH = "topics.md", 1700
LINK, COMMENT = re.compile(r"!?\[([^\]]*)\]\([^)]*\)"), re.compile(r"<!--.*?-->")


@dataclass(frozen=True)
class Section:
    title: str
    place: str
    text: str
    passages: tuple[str, ...]
    """Its paragraphs, rows and items, whose meanings are compared with a question's."""
    terms: tuple[str, ...] = ()
    """The entries of the manual's index that lead to it. They are passages too."""
    flags: tuple[str, ...] = ()
    """Those whose help it is."""


@dataclass(frozen=True)
class Block:
    """What is never cut: a line of prose or of a table, or a whole piece of code."""

    line: int
    text: str
    table_head: str = ""
    generated: bool = False


def blocks_of(page: str) -> Iterator[Block]:
    lines, generated, head = page.splitlines(), False, ""
    rest = enumerate(lines, 1)
    for number, line in rest:
        if COMMENT.fullmatch(line):
            generated = line.startswith("<!-- results:")
        elif line.startswith("```"):
            for _, inside in rest:
                line += f"\n{inside}"
                if inside.startswith("```"):
                    break
            yield Block(number, line)
        elif line.startswith("|") and not head:
            head = f"{line}\n{next(rest)[1]}"
        else:
            head = head if line.startswith("|") else ""
            yield Block(number, line, head, generated)


def joined(blocks: list[Block]) -> str:
    heads = [block.table_head for block in blocks]
    starts_table = [head and head != before for before, head in zip(["", *heads], heads, strict=False)]
    lines = (f"{x.table_head}\n{x.text}" if first else x.text for x, first in zip(blocks, starts_table, strict=True))
    return "\n".join(lines).strip("\n")


def evenly_cut(blocks: list[Block]) -> Iterator[list[Block]]:
    length = len(joined(blocks))
    share, part = length / (length // SECTION_LENGTH + 1), list[Block]()
    for block in blocks:
        if part and len(joined(part)) + len(block.text) / 2 > share and len(joined(part)) > share / 2 and block.text:
            yield part
            part = []
        part.append(block)
    yield part


def anchor_of(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def page_sections(path: Path, name: str, topics: Mapping[str, list[str]]) -> Iterator[Section]:
    headings: list[str] = []
    under: list[tuple[str, str, list[Block]]] = [(name, name, [])]
    for block in blocks_of(path.read_text(encoding="utf-8")):
        if heading := re.fullmatch(r"(#+) (.*)", block.text):
            headings[len(heading[1]) - 1 :] = [heading[2]]
            under.append((" > ".join(headings), name + f"#{anchor_of(heading[2])}" * (len(headings) > 1), []))
        else:
            under[-1][2].append(block)
    for title, link, blocks in under:
        if title.startswith("Reference > Commands"):  # `flag_sections` has them
            continue
        for part in evenly_cut(blocks):
            if written := [block for block in part if block.text]:
                passages = [f"{title}: {plain(block.text)}" for block in written if not block.generated] or [title]
                terms = tuple(topics.get(link, ()))
                yield Section(title, f"{name}:{written[0].line}", joined(part), (*passages, *terms), terms)


def with_short_ones_joined(sections: Iterable[Section]) -> list[Section]:
    """A page's introduction takes in the short sections that follow it."""
    first, *rest = sections
    while rest and len(first.text) + len(rest[0].text) < SECTION_LENGTH * 0.8 and rest[0].title != first.title:
        more = rest.pop(0)
        text = f"{first.text}\n\n## {more.title.rpartition(' > ')[2]}\n\n{more.text}"
        first = replace(first, text=text, passages=first.passages + more.passages, terms=first.terms + more.terms)
    return [first, *rest]


def read_topics() -> dict[str, list[str]]:
    """For each link and flag in the manual's index, the terms that lead to it."""
    topics: dict[str, list[str]] = {}
    for terms, links in re.findall(r"^- (.*?): ([\[`].*)", (MANUAL / TOPICS).read_text(encoding="utf-8"), re.MULTILINE):
        for link in re.findall(r"(?<=\]\()[^)]+|--[\w-]+", links):
            topics.setdefault(link, []).extend(terms.split("; "))
    return topics


def plain(markdown: str) -> str:
    return " ".join(re.sub(r"```\w*|[`|*]", " ", LINK.sub(r"\1", markdown)).split())


def folder_of(package: str) -> Path:
    """Without importing it."""
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    return Path(spec.origin).parent


def flag_sections(topics: Mapping[str, list[str]]) -> Iterator[Section]:
    """One for each flag of the scripts, with its defaults, and one for each command."""
    by_flag: dict[str, list[tuple[str, Path, docstrings.Field]]] = {}
    sources = [("every script", folder_of("gpu_buffers") / "run" / "startup" / "args.py", "RunArgs")]
    for owner, path, kind in sources + [(x.stem, x, "Args") for x in sorted(folder_of("gpu_algos").glob("[!_]*.py"))]:
        for field in docstrings.fields_of(docstrings.definition(path, kind)):
            by_flag.setdefault("--" + field.name.replace("_", "-"), []).append((owner, path, field))
    for flag, uses in by_flag.items():
        meanings: dict[str, dict[str, list[str]]] = {}
        for owner, _, field in uses:
            default = "none" if field.default.startswith("field(") else field.default
            meanings.setdefault(field.text or uses[0][2].text, {}).setdefault(default, []).append(owner)
        lines = [
            f"- {text}. Default: {'; '.join(f'{x} in ' + ', '.join(owners) for x, owners in defaults.items())}."
            for text, defaults in meanings.items()
        ]
        title, place = f"The flag {flag}", f"{uses[0][1].name}:{uses[0][2].line}"
        terms = tuple(topics.get(flag, ()))
        yield Section(title, place, "\n".join(lines), (*(f"{title}: {x}" for x in meanings), *terms), terms, (flag,))
    for name in cli.COMMANDS:
        path, line, summary, arguments = docstrings.command(name)
        lines = [summary, *(f"- {flag}: {text}" for flag, text in arguments.items())]
        passages = tuple(f"gatherrl {name}: {each}" for each in lines)
        yield Section(f"gatherrl {name}", f"{path.name}:{line}", "\n".join(lines), passages, flags=tuple(arguments))


def all_sections() -> list[Section]:
    pages, topics = {path.relative_to(MANUAL).as_posix(): path for path in sorted(MANUAL.rglob("*.md"))}, read_topics()
    cut = (page_sections(path, name, topics) for name, path in pages.items() if name != TOPICS)
    return [*(section for page in cut for section in with_short_ones_joined(page)), *flag_sections(topics)]
