"""Two files of prompts from model-written templates, with their rewards and tools. Running it writes them.

In `fields.jsonl` a reply must be one field of a message. In `orders.jsonl` an answer takes one tool call, or two of
which the second needs the first's result. Every row has tables of its own, so nothing can be memorised.
"""

import json
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

NAMES = "Ana Ben Chen Dara Emil Farah Gus Hana Ivan Jo Kofi Lena Mira Noor Omar Pia Ravi Sara Tom Uma".split()
CITIES = "Oslo Lima Cairo Tokyo Paris Denver Madrid Nairobi Sydney Boston Dublin Seoul Rome Delhi Quito Riga".split()
THINGS = "lamp chair kettle guitar ladder printer blanket camera helmet mirror".split()
MESSAGES = (
    "Hello, this is {name} from {city}. My {item} arrived broken, order {number}.",
    "Order {number} was a {item}. Please send it to {city}. Thanks, {name}",
    "{name} called about order {number}: the {item} has not reached {city} yet.",
    "Can you check the {item} that {name} ordered? It is number {number}, going to {city}.",
)
FIELDS = {"name": "customer's name", "city": "city", "item": "product", "number": "order number"}
QUESTIONS = {
    "customer": ("Who placed order {order}?", "Whose order is {order}?"),
    "home": ("Where does {name} live?", "Which city is {name} in?"),
    "destination": ("Which city is order {order} going to?", "Where will order {order} be delivered?"),
}


def words_in(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def exact(completion: str, answer: str) -> float:
    return float(words_in(completion) == words_in(answer))


def overlap(completion: str, answer: str) -> float:
    """The F1 of their words, as in SQuAD."""
    said = words_in(completion)
    return 2 * (answer.casefold() in said) / (len(said) + 1)


def get_customer(order: int, *, customers: dict[str, str]) -> str:
    """The name of the customer who placed an order."""
    return customers[str(order)]


def get_city(name: str, *, cities: dict[str, str]) -> str:
    """The city in which a customer lives."""
    return cities[name]


def correct(completion: str, answer: str) -> float:
    """It names the right customer or city, and no other of that kind."""
    kind = CITIES if answer in CITIES else NAMES
    return float({word.casefold() for word in kind} & set(words_in(completion)) == {answer.casefold()})


def field_row(draw: random.Random) -> dict[str, Any]:
    values = {"name": draw.choice(NAMES), "city": draw.choice(CITIES), "item": draw.choice(THINGS)}
    values["number"], field = str(draw.randrange(1000, 10_000)), draw.choice(list(FIELDS))
    text = f"{draw.choice(MESSAGES).format(**values)}\n\nReply with only the {FIELDS[field]}."
    return {"prompt": [{"role": "user", "content": text}], "answer": values[field]}


def order_row(draw: random.Random) -> dict[str, Any]:
    names, orders = draw.sample(NAMES, 4), draw.sample(range(100, 1000), 4)
    cities = dict(zip(names, draw.sample(CITIES, 4), strict=True))
    kind, name, order = draw.choice([*QUESTIONS, "destination"]), names[0], orders[0]
    calls = [{"name": "get_customer", "arguments": {"order": order}}] * (kind != "home")
    calls += [{"name": "get_city", "arguments": {"name": name}}] * (kind != "customer")
    answer = name if kind == "customer" else cities[name]
    prompt = draw.choice(QUESTIONS[kind]).format(order=order, name=name)
    tables = {"customers": dict(zip(map(str, orders), names, strict=True)), "cities": cities}
    return {"prompt": prompt, "answer": answer, "solution": [*calls, answer], **tables}


def write(path: Path, row: Callable[[random.Random], dict[str, Any]]) -> None:
    draw = random.Random(0)
    path.write_text("".join(json.dumps(row(draw)) + "\n" for _ in range(1000)), encoding="utf-8")


if __name__ == "__main__":
    write(Path("fields.jsonl"), field_row)
    write(Path("orders.jsonl"), order_row)
