"""Keep passwords, keys and tokens out of whatever is written or printed."""

import contextlib
import functools
import hashlib
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TextIO

HIDDEN = "<secret>"
PLACEHOLDER = re.compile(r"<secret( [0-9a-f]{3})?>")
CERTAIN = re.compile(
    r"(pass(word|wd|phrase|code)|secret|credential|(api|access|private|licen[cs]e|auth|app|client|session)_?key)s?(_|$)"
    r"|(^|_)(pwd|pw|pass|creds|auth|authorization|bearer|cookies?|jwt|webhook(_url)?)$|token$|^key$"
)
# These name an entry, a place or a size.
HARMLESS = re.compile(
    r"(^|_)(obs|observation|state|action|reward|cost|goal|info|image|pixel|camera|mask|score|success|metric|sort|"
    r"group|index|primary|column|feature|input|output|target|label|task|door|rng|prng|random)_key$"
    r"|(^|_)(pad|eos|bos|unk|sep|cls|mask|stop|start|end|image)_token$"
    r"|_(file|path|dir|folder|name|env|var|length|size|count)$|^(max|min|num|n)_|_(per|first|second|forward)_(token|pass)$"
)
IN_TEXT = re.compile(
    r"(?<=://)(?P<user>[^/\s]+|[^/\s:@]*:(?!\d+/)[^\s@]+)(?=@[\w\[])"
    r"|(?<![\w-])(?P<name>[\w-]+)=(?P<value>[^&;\s'\",)]+)"
    r"|(?<=\b[Bb]earer )(?P<bearer>[\w.~+/=-]{6,})"
)
SIGNATURES = ("sig", "signature", "x_amz_signature", "x_goog_signature")
SHORTEST = 3  # a shorter one cannot be told from the words around it

_known: set[str] = set()
_guards = 0


def words_of(name: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", str(name)).lower().rstrip("_0123456789")


def placeholder_for(name: object, value: Any) -> str | None:
    """None unless a value under this name is a secret."""
    words = words_of(name)
    if not value or isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 1000):
        return None
    if isinstance(value, str) and PLACEHOLDER.fullmatch(value):
        return value
    if HARMLESS.search(words):
        return None
    if CERTAIN.search(words):
        return HIDDEN
    return doubtful(value) if words.endswith("_key") and isinstance(value, str) else None


def doubtful(text: str) -> str:
    """`level_key` may choose the task. Twelve bits tell two values apart, and are too few to give one away."""
    return f"<secret {hashlib.sha256(os.fsencode(text)).hexdigest()[:3]}>"


def redacted(value: Any, name: object = "") -> Any:
    """A copy with a placeholder for each secret, at any depth. From now on no message shows those either."""
    if placeholder := placeholder_for(name, value):
        note(value)
        return placeholder
    if isinstance(value, Mapping):
        return {key: redacted(each, key) for key, each in value.items()}
    if isinstance(value, list | tuple):
        is_pair = len(value) == 2 and isinstance(value[0], str) and words_of(value[0]).startswith(("authoriz", "x_"))
        items = [value[0], redacted(value[1], value[0])] if is_pair else list(map(redacted, value))
        return items if isinstance(value, list) else tuple(items)
    return IN_TEXT.sub(without_credentials, value) if isinstance(value, str) else value


def without_credentials(found: re.Match[str]) -> str:
    if not (name := found["name"]):
        user, colon, password = found[0].partition(":")
        note(password if colon else user if len(user) >= 8 else None)
        return HIDDEN if colon or found["bearer"] or user == HIDDEN else doubtful(user)
    value = found["value"]
    if value.startswith("<secret"):
        return found[0]
    return f"{name}={redacted(value, 'secret' if words_of(name) in SIGNATURES else name)}"


def note(secret: Any) -> None:
    if isinstance(secret, Mapping | list | tuple):
        for each in secret.values() if isinstance(secret, Mapping) else secret:
            note(each)
    elif isinstance(secret, str | int) and len(text := str(secret)) >= SHORTEST and not PLACEHOLDER.search(text):
        _known.update((text, repr(text)[1:-1]))
        guard_streams()


def note_typed(words: Sequence[str]) -> None:
    """Before they are parsed, since a refusal may quote them."""
    for before, word in itertools.pairwise(["", *words]):
        redacted(word, before if before.startswith("--") and "=" not in before and word[:2] != "--" else "")


def has_secrets() -> bool:
    return bool(_known)


def scrubbed(text: str) -> str:
    """Without the secrets that this process has met."""
    for secret in sorted((each for each in tuple(_known) if each in text), key=len, reverse=True):
        text = text.replace(secret, HIDDEN) if len(secret) >= 8 else re.sub(alone(secret), HIDDEN, text)
    return text


def alone(secret: str) -> str:
    return rf"(?<![A-Za-z0-9<]){re.escape(secret)}(?![A-Za-z0-9])"


def without_literals(source: bytes, flags: Mapping[str, Any]) -> bytes:
    """A script's text, without the secrets among these flags that it spells out as defaults."""
    for name, value in flags.items():
        if isinstance(value, Mapping):
            source = without_literals(source, value)
        elif isinstance(value, str) and (hidden := redacted(value, name)) != value and len(value) >= 8:
            for quote in "'\"":
                source = source.replace(os.fsencode(quote + value + quote), os.fsencode(quote + hidden + quote))
    return source


class ScrubbedStream:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(scrubbed(text))
        return len(text)

    def for_worker(self) -> Callable[[], None]:
        """What a process that shares this stream must call first."""
        return functools.partial(scrub_for_good, tuple(_known))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def scrub_for_good(secrets: Sequence[str]) -> None:
    global _guards
    _guards += 1
    note(secrets)


def guard_streams() -> None:
    for name in ("stdout", "stderr") if _guards and _known else ():
        if (stream := getattr(sys, name)) and not isinstance(stream, ScrubbedStream):
            setattr(sys, name, ScrubbedStream(stream))


@contextlib.contextmanager
def scrubbing_output() -> Iterator[None]:
    """For a whole program. A simulator's traceback or log line may quote a secret, and a sweep keeps those in files."""
    global _guards
    _guards, crashed = _guards + 1, False
    for name, value in os.environ.items():  # a constructor may read these itself
        could_be = len(value) >= 12 and not (os.path.isabs(value) or name.startswith("WANDB_"))
        if could_be and placeholder_for(name, value) == HIDDEN:
            note(value)
    try:
        yield
    except SystemExit as error:
        error.code = scrubbed(error.code) if isinstance(error.code, str) else error.code
        error.args = tuple(scrubbed(each) if isinstance(each, str) else each for each in error.args)
        raise
    except Exception:
        crashed = True  # its traceback is yet to be printed
        raise
    finally:
        _guards -= 1
        for name in () if crashed or _guards else ("stdout", "stderr"):
            if isinstance(stream := getattr(sys, name), ScrubbedStream):
                setattr(sys, name, stream.stream)
        if not (crashed or _guards):
            _known.clear()
