"""A user's text files and spreadsheets are read as they were meant, or refused with a remedy that works."""

import json
from pathlib import Path

import pytest

from gpu_envs import EnvError
from gpu_envs.builtin.science.regions import parse_regions, read_regions
from gpu_envs.json_lines import read_json_lines

READERS = {
    "name,population\nŁódź,5\n": lambda file: read_regions(file).names[0],
    json.dumps({"a": "Łódź"}, ensure_ascii=False): lambda file: read_json_lines(file, "a", (), lambda _, x: x["a"])[0],
}


@pytest.mark.parametrize("encoding", ["cp1250", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("text", READERS, ids=["csv", "jsonl"])
def test_only_utf_8_is_read(text, encoding):
    (file := Path("file")).write_text(text, encoding)
    with pytest.raises(EnvError, match=r"file is not UTF-8 text\. Save .*UTF-8"):
        READERS[text](file)
    for saved in ("utf-8", "utf-8-sig"):
        file.write_text(text, saved)
        assert READERS[text](file) == "Łódź"


def test_utf_16_without_a_mark_is_refused_though_its_bytes_are_valid():
    Path("file").write_text("name,population\nA,5\n", "utf-16-le")
    with pytest.raises(EnvError, match="not UTF-8"):
        read_regions("file")


@pytest.mark.parametrize(
    ("heading", "cell", "name", "value"),
    [("Reproduction number", "3", "r0", 3), ("IFR", "2%", "fatality", 0.02), ("", "12", "life_years", 12)],
)
def test_numbers_under_an_unknown_heading_never_give_way_to_a_default(heading, cell, name, value):
    sheet = f"name,population,{{}}\nA,5,{cell}\n"
    with pytest.raises(EnvError, match=f"column 3, .*{heading.lower()[:3]}.* Name it as one of .*{name}.* with #"):
        parse_regions(sheet.format(heading))
    assert parse_regions(sheet.format(name)).values[name].tolist() == [value]
    assert parse_regions(sheet.format(f"# {heading}")).values["r0"].tolist() == [2.5]


def test_columns_that_can_hold_no_parameter_are_left_out():
    assert parse_regions(",name,population,capital\n0,A,5,X\n1,B,15,Y\n").values["population"].tolist() == [5, 15]


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ("A,120|B,45|Total (all regions),165", 4),
        ("A,120|B,45|Average,82", 4),
        ("Poland,165|A,120|B,45", 2),
        ("A,1200|Poland,1751|B,450|C,100", 3),
        ("A,12|B,5|North,17|C,3|D,8|South,11", 4),
        ("North,17|A,12|B,5|South,11|C,3|D,8", 5),
        ("A,12|B,5|North,17|C,3|D,8|South,11|Poland,28", 4),
    ],
)
def test_a_row_that_sums_up_others_is_no_region(rows, line):
    lines = ["name,population", *rows.split("|")]
    name = lines[line - 1].partition(",")[0]
    with pytest.raises(EnvError, match=rf"line {line}, '{name[:5]}.*Delete the row.* with \(region\)"):
        parse_regions("\n".join(lines))
    marked = "\n".join(lines).replace(name, f"{name} (region)")
    assert len(parse_regions(marked).names) == len(lines) - 1
    regions = [row for row in lines if row.partition(",")[0] in ("name", *"ABCD")]
    assert len(parse_regions("\n".join(regions)).names) == len(regions) - 1
