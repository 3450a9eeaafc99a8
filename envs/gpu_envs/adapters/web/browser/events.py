"""Clicks and typing as DevTools' input events. They are sent at once, where Playwright's own would wait for each."""

from collections.abc import Iterator
from typing import Any

Event = tuple[str, dict[str, Any]]
MOST_KEYS = 200
"""Of a longer text only the end is typed key by key, and the rest is pasted."""
NAMED = {"\n": ("Enter", "Enter", 13, "\r"), "\b": ("Backspace", "Backspace", 8, ""), " ": (" ", "Space", 32, " ")}
SHIFT = 8


def click(x: float, y: float, count: int) -> Iterator[Event]:
    """`count` is 2 for the second click of a double click."""
    yield "Input.dispatchMouseEvent", {"type": "mouseMoved", "x": x, "y": y}
    for kind, held in (("mousePressed", 1), ("mouseReleased", 0)):
        button = {"button": "left", "buttons": held, "clickCount": count}
        yield "Input.dispatchMouseEvent", {"type": kind, "x": x, "y": y, **button}


def typing(text: str) -> Iterator[Event]:
    """Over a selection, which an empty text deletes."""
    text = text.replace("\r\n", "\n").encode(errors="replace").decode()
    if pasted := text[:-MOST_KEYS]:
        yield "Input.insertText", {"text": pasted}
    for character in text[-MOST_KEYS:] or "\b":
        if character not in NAMED and not (character.isascii() and character.isprintable()):
            yield "Input.insertText", {"text": character}
            continue
        code = f"Key{character.upper()}" if character.isalpha() else f"Digit{character}" * character.isdigit()
        key, code, number, typed = NAMED.get(character) or (character, code, ord(code[-1]) if code else 0, character)
        pressed = {"key": key, "code": code, "windowsVirtualKeyCode": number, "modifiers": SHIFT * character.isupper()}
        yield "Input.dispatchKeyEvent", {"type": "keyDown", "text": typed, **pressed}
        yield "Input.dispatchKeyEvent", {"type": "keyUp", **pressed}
