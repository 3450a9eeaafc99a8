"""Actions on a page, and the page itself, as text."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

VERBS = ("click", "type", "select", "scroll", "answer")
"""Those of admissible actions."""
FORMS = 'click ELEMENT, type ELEMENT "text", select ELEMENT "option", scroll down, scroll up or answer "text"'
ALL_FORMS = FORMS.replace(" or answer", ', click X,Y, press "key", back or answer')
KEY = (
    r"((Control|Shift|Alt|Meta)\+){0,3}"
    r"(Enter|Tab|Escape|Space|Backspace|Delete|Home|End|Page(Up|Down)|Arrow(Up|Down|Left|Right)|F[1-9]|[A-Za-z0-9])"
)
QUOTED = r'"(?:[^"\\]|\\.)*"'
TARGET = rf"\[?[0-9]{{1,9}}\]?(?!\S)|{QUOTED}"
PATTERNS = {
    "click": rf"(?P<target>{TARGET})|(?P<text>[0-9]{{1,4}}, ?[0-9]{{1,4}})",
    "type": rf"(?P<target>{TARGET})\s+(?P<text>.+)",
    "select": rf"(?P<target>{TARGET})\s+(?P<text>.+)",
    "scroll": rf"((?P<target>{TARGET})\s+)?(?P<text>up|down)",
    "answer": r"(?P<text>.+)",
    "press": rf'(?P<text>(?-i:"{KEY}"|{KEY}))',
    "back": "",
}
Page = Mapping[str, Any]


class Action(NamedTuple):
    verb: str
    target: int | str | None = None
    """An element's number, from 1, or its label."""
    text: str | None = None

    def __str__(self) -> str:
        target = quote(self.target) if isinstance(self.target, str) else self.target
        text = self.text if self.verb in ("scroll", "click") or self.text is None else quote(self.text)
        return " ".join(str(word) for word in (self.verb, target, text) if word is not None)


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def unquote(text: str) -> str:
    """Text without quotes around it is taken as it stands."""
    try:
        return json.loads(text, strict=False) if re.fullmatch(QUOTED, text) else text
    except ValueError:
        return text[1:-1]


def parse(reply: str) -> Action | None:
    """From a reply's first line."""
    verb, _, rest = reply.strip().partition("\n")[0].strip().partition(" ")
    if (verb := verb.lower()) not in PATTERNS or not (found := re.fullmatch(PATTERNS[verb], rest.strip(), re.I)):
        return None
    target, text = found.groupdict().get("target"), found.groupdict().get("text")
    element = target and (unquote(target) if target.startswith('"') else int(target.strip("[]")))
    return Action(verb, element, text and (text.lower() if verb == "scroll" else unquote(text)))


def index_of(action: Action, elements: Sequence[Page]) -> int | None:
    """Of the element that it names. Among several with one label, the first that takes such an action."""
    if isinstance(action.target, int):
        return action.target - 1 if 1 <= action.target <= len(elements) else None
    named = [index for index, element in enumerate(elements) if element["label"] == action.target]
    return next((index for index in named if action.verb in elements[index]["verbs"]), named[0] if named else None)


def admissible(page: Page) -> list[Action]:
    """What can be typed is what the instruction has in quotes. What can be answered is a text on the page."""
    elements, actions = page["elements"], []
    to_type = dict.fromkeys(re.findall(r'["“]([^"“”]+)["”]', page["instruction"]))
    shared = Counter((verb, element["label"]) for element in elements for verb in element["verbs"])
    for number, element in enumerate(elements, 1):
        for verb in element["verbs"]:
            target = element["label"] if element["label"] and shared[verb, element["label"]] == 1 else number
            texts = {"click": [None], "type": to_type, "select": element["options"], "scroll": element["scrolls"]}[verb]
            actions += [Action(verb, target, text) for text in texts]
    actions += [Action("scroll", None, direction) for direction in page["scrolls"]]
    answers = [element["label"] for element in elements if page["asks"] and not element["verbs"]]
    return actions + [Action("answer", None, text) for text in dict.fromkeys(answers) if text]


def describe(page: Page, with_elements: bool = True) -> str:
    lines = [page["instruction"]]
    for number, element in enumerate(page["elements"] if with_elements else (), 1):
        line = f"[{number}] {element['role']}" + f" {quote(element['label'])}" * bool(element["label"])
        line += f" = {quote(element['value'])}" if element["value"] is not None else " checked" * element["checked"]
        options = ", ".join(map(quote, element["options"]))
        lines.append(line + f" of {options}" * bool(options))
    lines += [f"There is more if you scroll {direction}." for direction in page["scrolls"] if with_elements]
    return "\n".join(lines)
