"""A user's text file."""

from pathlib import Path

from .errors import EnvError


def read_text(path: Path, remedy: str = "Save it with the encoding UTF-8") -> str:
    """With any byte-order mark removed, and every line ended by a newline alone."""
    refusal = EnvError(f"{path} is not UTF-8 text. {remedy}.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise EnvError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise refusal from None
    if "\0" in text:  # valid UTF-8, but in no text
        raise refusal
    return text
