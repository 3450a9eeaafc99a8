"""From a command line to a script's `Args`. tyro parses; this adds presets and the spellings that it lacks."""

import ast
import dataclasses
import difflib
import json
import math
import re
import sys
import typing
from collections.abc import Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, TypeVar

import tyro

from ..messages.errors import RunError
from .args import RunArgs, preset_of
from .flag import RULE, rules_of, spell

ArgsT = TypeVar("ArgsT")
Presets = Mapping[str, Mapping[str, Any]]
SHARED = {field.name for field in dataclasses.fields(RunArgs)}
BOOLEANS = {"true": True, "false": False}
# Where commas may belong to one number: 1,500 or 1.000,5, and in any place 1,000 or 0,05.
COMMA_IN_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+(\.\d*)?|\d{1,3}(\.\d{3})+,\d+)")
LEADING_ZERO = re.compile(r"[-+\d.,\[\]() ]*\d,0\d[-+\d.,\[\]() ]*")


def parse_args(args_class: type[ArgsT], presets: Presets | None = None, argv: Sequence[str] | None = None) -> ArgsT:
    """The class's defaults, then the preset's, then explicit flags. `env_kwargs` merges key by key."""
    presets = presets or {}
    hints = {**typing.get_type_hints(args_class), "preset": str}
    tokens, preset, pairs = normalise(sys.argv[1:] if argv is None else argv, hints)
    defaults: Any = args_class(**preset_of(presets, preset))

    # tyro sees --preset and --env-kwargs only so that --help lists them.
    preset_help = f"a named set of defaults ({', '.join(presets) or 'none here'}); explicit flags win"
    pairs_help = "arguments for the environment, such as N=6 local_ratio=0.25"
    extra: list[tuple[str, Any, Any]] = [
        ("env_kwargs", Annotated[tuple[str, ...], tyro.conf.arg(metavar="KEY=VALUE ...", help=pairs_help)], ()),
        ("preset", Annotated[str | None, tyro.conf.arg(metavar="NAME", help=preset_help)], preset),
    ]
    # tyro would list a switch such as no_async as --no-async and --no-no-async, so it is shown only the first.
    negatives = [name for name in field_values(defaults) if name.startswith("no_") and hints[name] is bool]
    extra += [(name, Annotated[bool, tyro.conf.FlagCreatePairsOff], False) for name in negatives]
    for name, rule in rules_of(args_class).items():
        extra.append((name, hints[name] | None, dataclasses.field(default=None, metadata={RULE: rule})))
    for name in negatives:
        tokens = settle_switch(tokens, name, getattr(defaults, name))
    flags_class = dataclasses.make_dataclass("Flags", extra, bases=(args_class,))
    # The script's own flags come first.
    fields = flags_class.__dataclass_fields__  # type: ignore[attr-defined]
    flags_class.__dataclass_fields__ = dict(sorted(fields.items(), key=lambda item: item[0] in SHARED))  # type: ignore[attr-defined]
    description = sys.modules[args_class.__module__].__doc__ if args_class.__module__ in sys.modules else None
    default = flags_class(**{**field_values(defaults), "env_kwargs": (), **dict.fromkeys(negatives, False)})
    flags = field_values(tyro.cli(flags_class, args=tokens, default=default, description=description))

    del flags["preset"]
    args: Any = args_class(**{**flags, "env_kwargs": {**defaults.env_kwargs, **parse_env_kwargs(pairs)}})
    args.preset = preset  # for the record
    return args


def field_values(args: Any) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in dataclasses.fields(args) if field.init}


def normalise(argv: Sequence[str], hints: Mapping[str, Any]) -> tuple[list[str], str | None, list[str]]:
    """Tokens in the spelling that tyro takes, the preset's name, and the words given to --env-kwargs."""
    groups: list[list[str]] = []
    for token in argv:
        if token.startswith("--") or token == "-h":
            groups.append(token.split("=", 1))
        elif groups:
            groups[-1].append(token)
        else:
            raise RunError(f"Expected a flag, not {token!r}. --help lists them.")

    tokens: list[str] = []
    preset, pairs = None, []
    for flag, *values in groups:
        name = flag.removeprefix("--").replace("-", "_")
        kinds = (hints.get(name), *typing.get_args(hints.get(name)))
        if flag in ("-h", "--help"):
            tokens.append(flag)
        elif name.startswith("env_kwargs."):
            if len(values) != 1:
                raise RunError(f"{flag} takes one value, as in {flag}=6.")
            text = repr(values[0]) if "=" in values[0] and parse_value(values[0]) == values[0] else values[0]
            pairs.append(f"{flag.partition('.')[2]}={text}")
        elif name == "env_kwargs":
            pairs += values
        elif name == "preset":
            if len(values) != 1:
                raise RunError("--preset takes one name.")
            preset = None if values[0] == "None" else values[0]
        elif hints.get(name) is bool or hints.get(name.removeprefix("no_")) is bool:
            if len(values) > 1 or (values and values[0].lower() not in (*BOOLEANS, "0", "1")):
                raise RunError(f"{flag} takes True, False or no value, not {' '.join(values)!r}.")
            on = not values or values[0].lower() in ("true", "1")
            if name not in hints:
                name, on = name.removeprefix("no_"), not on
            tokens.append(spell(name if on else f"no_{name}"))
        elif bool in kinds:  # such a switch may also be None
            words = [{"1": "True", "0": "False"}.get(value, value.capitalize()) for value in values]
            tokens += [spell(name), *(words or ["True"])]
        elif name.startswith("no_") and not values and bool in typing.get_args(hints.get(name[3:])):
            tokens += [spell(name[3:]), "False"]
        elif name in hints:
            tuples = [kind for kind in kinds if typing.get_origin(kind) in (tuple, list)]
            values = items_of(values) if tuples else values
            if int in (*kinds, *(item for kind in tuples for item in typing.get_args(kind))):
                values = [as_integer(value) for value in values]
            tokens += [spell(name), *values]
        else:
            near = difflib.get_close_matches(name, hints, n=3)
            remedy = f"Did you mean {' or '.join(map(spell, near))}?" if near else "--help lists them."
            raise RunError(f"There is no flag {flag}. {remedy}")
    return tokens, preset, pairs


def items_of(values: list[str]) -> list[str]:
    """A list as a wandb agent writes it, '[32, 32]', as a word for each item. A shell may have split it."""
    text = " ".join(values)
    if text.startswith(("[", "(")) and isinstance(items := parse_value(text), list | tuple):
        return [str(item) for item in items]
    return values


def settle_switch(tokens: Sequence[str], name: str, default: bool) -> list[str]:
    """The tokens with this switch once if it ends up on, and otherwise without it."""
    meanings = {spell(name): True, spell(f"no_{name}"): False}
    on = next((meanings[token] for token in reversed(tokens) if token in meanings), default)
    return [spell(name)] * on + [token for token in tokens if token not in meanings]


def as_integer(text: str) -> str:
    """'1e6' and '1_000_000' as '1000000'. Anything else is left for tyro to judge."""
    try:
        number = Decimal(text)
    except InvalidOperation:
        return text
    whole = number.is_finite() and number.adjusted() < 30 and number == number.to_integral_value()
    return str(int(number)) if whole else text


def with_integers(argv: Sequence[str], hints: Mapping[str, Any]) -> list[str]:
    """A command's words, with `as_integer` applied to the values of flags that take whole numbers."""
    words, whole = [], False
    for word in argv:
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        if flag:
            hint = hints.get(flag[2:].replace("-", "_"))
            whole = int in (hint, *typing.get_args(hint))
        words.append(flag + equals + (as_integer(value) if whole else value))
    return words


def parse_env_kwargs(words: Sequence[str]) -> dict[str, Any]:
    """As `parse_pairs`, where each key takes one value, so that 1,500 could be either a number or a pair."""
    return parse_pairs(words, ambiguous=COMMA_IN_NUMBER)


def parse_pairs(words: Sequence[str], ambiguous: re.Pattern[str] = LEADING_ZERO) -> dict[str, Any]:
    """KEY=VALUE words as a dict. A wandb agent passes them all in one word, or as a dict's text.

    A key with dots, as in config.prize=5, is an entry of a nested dict.
    """
    kwargs: dict[str, Any] = {}
    for word in words:
        if word.lstrip().startswith("{") and isinstance(mapping := parse_value(word.strip()), dict):
            kwargs.update({str(key): value for key, value in mapping.items()})
            continue
        is_one = re.fullmatch(r"""[\w.-]+=('[^']*'|"[^"]*")""", word)  # a quoted text may hold what looks like a pair
        for pair in [word] if is_one else filter(None, re.split(r"\s+(?=[A-Za-z_][\w.-]*=)", word.strip())):
            key, equals, value = pair.partition("=")
            first, *inner = key.split(".")
            if not (equals and first.replace("-", "_").isidentifier() and all(inner)):
                raise RunError(f"--env-kwargs takes KEY=VALUE pairs such as N=6, not {pair!r}.")
            if ambiguous.fullmatch(value) or LEADING_ZERO.fullmatch(value):
                raise RunError(
                    f"{pair} is ambiguous. Write a number without commas, as in {key}=1000 or {key}=0.5, a list in "
                    f"brackets, as in '{key}=[1, 0]', and a text in quotes, as in \"{key}='{value}'\"."
                )
            path = [first.replace("-", "_"), *inner]
            entries = kwargs
            for name in path[:-1]:
                if not isinstance(entries := entries.setdefault(name, {}), dict):
                    raise RunError(f"{pair} sets an entry of {name}, which is given as {entries!r} and not as a dict.")
            entries[path[-1]] = parse_value(value)
    if reserved := sorted(kwargs.keys() & {"num_envs", "device", "env_id"}):
        raise RunError(f"Set {reserved[0]} with {spell(reserved[0])}, not in --env-kwargs.")
    return kwargs


def parse_value(text: str) -> Any:
    """A Python or JSON literal where the text is one, else the text itself."""
    if text.lower() in (*BOOLEANS, "none", "null"):
        return BOOLEANS.get(text.lower())
    if re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d+", text) and (integer := as_integer(text)) != text:
        return int(integer)
    for parse in (ast.literal_eval, json.loads):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError):
            continue
    return text


def check_numbers(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Refuse NaN in any flag. Infinity may mean "no limit" to a user's script, so a flag's range judges that."""
    for name, value in given.items():
        default = defaults.get(name)
        for each in value if isinstance(value, tuple | list) else [value]:
            if (
                isinstance(each, float)
                and math.isnan(each)
                and not (isinstance(default, float) and math.isnan(default))
            ):
                raise RunError(f"{spell(name)} must be a number, not nan.")
