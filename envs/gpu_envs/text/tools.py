"""Python functions that a model may call."""

import inspect
import json
import typing
from collections.abc import Collection, Mapping
from typing import Any

from ..errors import EnvError, import_extra
from .calls import Failure, Function


class Tool:
    """A keyword-only parameter with a column's name gets that column. The model neither sees nor sets it."""

    def __init__(self, name: str, function: Function, columns: Collection[str]) -> None:
        self.name, self.function = name, function
        parameters = inspect.signature(function).parameters.values()
        self.hidden = [each.name for each in parameters if each.kind == each.KEYWORD_ONLY and each.name in columns]
        if odd := [each for each in parameters if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]:
            raise EnvError(f"A model gives a tool's arguments by name, so {name}() cannot take {odd[0]}.")
        self.shown = inspect.Signature([each for each in parameters if each.name not in self.hidden])
        self.schema = self.describe()

    def describe(self) -> dict[str, Any]:
        """As transformers does, which insists on a type and a description for each parameter."""
        utils = import_extra("transformers.utils", "transformers", "A tool")

        def stand_in() -> None: ...

        doc, names = inspect.getdoc(self.function) or self.name, self.shown.parameters
        try:
            hints = typing.get_type_hints(self.function)
            stand_in.__annotations__ = {name: hints.get(name, str) for name in names}
            typed = [each.replace(annotation=stand_in.__annotations__[name]) for name, each in names.items()]
            vars(stand_in)["__signature__"] = inspect.Signature(typed)
            stand_in.__name__, stand_in.__doc__ = self.name, doc
            try:
                return utils.get_json_schema(stand_in)
            except utils.DocstringParsingException:
                stand_in.__doc__ = "\n".join(["?\n\nArgs:", *(f"    {name}: ?" for name in names)])
                schema = utils.get_json_schema(stand_in)
        except (NameError, TypeError, utils.TypeHintParsingException) as error:
            raise EnvError(f"The parameters of {self.name}() cannot be described to a model: {error}") from None
        for each in schema["function"]["parameters"]["properties"].values():
            del each["description"]
        schema["function"]["description"] = doc
        return schema

    def call(self, arguments: Mapping[str, Any], columns: Mapping[str, Any]) -> Any:
        try:
            self.shown.bind(**arguments)
        except TypeError as error:
            return Failure(f"{self.name}({', '.join(self.shown.parameters)}) {error}")
        return self.function(**arguments, **{name: columns.get(name) for name in self.hidden})


def as_observation(result: Any, most_characters: int) -> str:
    if isinstance(result, Failure):
        result = f"Error: {result.cause}"
    try:
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    except (TypeError, ValueError):  # keys that JSON does not have, or a cycle
        text = str(result)
    text = text.encode(errors="replace").decode()
    return text if len(text) <= most_characters else f"{text[:most_characters]} [cut from {len(text):,} characters]"
