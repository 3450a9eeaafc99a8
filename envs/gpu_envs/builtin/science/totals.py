"""Rows of a spreadsheet that sum up other rows, and would count their people twice."""

import math
import re
from collections.abc import Sequence

PLAIN_TOTAL = re.compile(r"(grand |sub)?(totals?|sum)\W*", re.IGNORECASE)
SUMMARY = re.compile(
    r"\b((sub)?tota(a?l|ls|le)|sum(me)?|(ins)?gesamt|overall|combined|nationwide|average|mean|median|all regions)\b"
    r"|^all$",
    re.IGNORECASE,
)
ROUNDING = 0.002


def sum_among(numbers: Sequence[float]) -> int | None:
    """The index of one that is the sum of all the others, or of a group where every group has its sum."""
    count, whole = len(numbers), sum(numbers)
    for index, number in enumerate(numbers):
        # Among three, the middle one is more likely a coincidence.
        if (count > 3 or (count == 3 and index != 1)) and math.isclose(number, whole - number, rel_tol=ROUNDING):
            return index
    for order in (range(count), range(count)[::-1]):
        sums, group = list[int](), list[float]()
        for index in order:
            if len(group) > 1 and math.isclose(numbers[index], sum(group), rel_tol=ROUNDING):
                sums, group = [*sums, index], []
            else:
                group.append(numbers[index])
        if sums and (not group or math.isclose(3 * sum(group), whole, rel_tol=ROUNDING)) and len(group) < 2:
            return sums[0]
    return None
