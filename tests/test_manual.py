"""The manual against the product: its commands run, and its flags, messages and links exist."""

import ast
import re
import runpy
import shlex
from pathlib import Path

import pytest
from language_models import tiny_model
from support import ROOT, read_json, train

from gpu_algos import grpo_lm_gpu
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.ask import search, sections
from gpu_benchmark.commands.scripts import import_script, parse_flags, shipped_scripts
from gpu_benchmark.studies import manual

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
SHORT = {"total-timesteps": 512, "num-envs": 8, "num-steps": 16, "eval-episodes": 2, "execution": "eager"}
SHORT_FLAGS = [f"--{name}={value}" for name, value in SHORT.items()]


def code_in(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_shortened(line):
    program, *words = shlex.split(line, comments=True)
    if program == "gatherrl":
        added = {"check": SHORT_FLAGS[1:3], "ask": ["--model=."], "eval": ["--video-episodes=1"]}
        gatherrl([*words, *added.get(words[0], [])])
    else:
        script = import_script(Path(words[0]))
        script.main(parse_flags(script, [*words[1:], *SHORT_FLAGS]))


@pytest.mark.slow
def test_the_tutorial(capsys):
    for language, code in code_in(DOCS / "tutorial.md"):
        if language == "bash":
            for line in code.splitlines():
                run_shortened(line)
        elif language == "diff":
            before, after = ("".join(x[1:] for x in code.splitlines(True) if x[0] in kept) for kept in (" -", " +"))
            source = Path("kl_ppo.py").read_text()
            assert source.count(before) == 1
            Path("kl_ppo.py").write_text(source.replace(before, after))
        elif language == "toml":
            flags = "".join(f"{name} = {value!r}\n" for name, value in SHORT.items())
            Path("compare.toml").write_text(code.replace("seeds = 5", "seeds = 2") + flags)
        else:
            exec(code, names := {})
    assert "exactly the eager results" in capsys.readouterr().out and Path("swing.gif").stat().st_size > 1000
    assert "kl_ppo" in Path("report/report.md").read_text() and Path("report/improvement.pdf").exists()
    assert read_json("runs/mine/config.json")["args"]["kl_coef"] == 3 and names["torque"].shape == (1, 1)


def test_the_readmes_commands(capsys):
    """CI itself runs the two that install."""
    (_, installing), (_, using) = code_in(ROOT / "README.md")
    assert installing.splitlines()[1].rpartition("bin/")[2] in (ROOT / ".ci" / "run").read_text().splitlines()
    for line in using.splitlines():
        run_shortened(line)
    assert read_json("runs/first/result.json")["env_steps"] == 512 and any(Path("runs/first/evaluations").iterdir())
    assert "--slurm" in capsys.readouterr().out


@pytest.mark.slow
def test_the_call_for_users_of_stable_baselines3():
    (code,) = (code for language, code in code_in(DOCS / "from-stable-baselines3.md") if language == "python")
    exec(code.replace("100_000", "8192, execution='eager', eval_episodes=2"), names := {})
    assert names["action"].shape == (1,) and names["result"]["env_steps"] == 8192


@pytest.mark.slow
def test_the_notebooks_cell_and_the_head_start():
    (_, code), *_ = code_in(DOCS / "notebook.md")
    exec(code.replace("num_envs=16", "num_envs=16, total_timesteps=512, eval_episodes=2"), names := {})
    assert names["result"]["env_steps"] == 512 and names["reward"] < 0
    (_, rule), (_, training), (_, keeping), (_, log), *_ = code_in(DOCS / "demonstrations.md")
    Path("rule.py").write_text(rule), Path("log.csv").write_text(log)
    gatherrl(shlex.split(keeping.replace("50", "2"))[1:])
    assert train("sac_gpu", f"{training.partition('.py ')[2]} data/rule-v0 log.csv")["env_steps"] == 640


@pytest.mark.slow
def test_from_a_game_to_a_rated_policy(capsys):
    (_, game), (_, commands), *_ = code_in(DOCS / "opponents.md")
    Path("nim.py").write_text(game)
    for line in commands.splitlines():
        run_shortened(line)
    assert "Elo" in capsys.readouterr().out and Path("report/cross_play_1.png").exists()


def test_every_command_of_a_shipped_script_parses():
    lines = {line for page in PAGES for language, code in code_in(page) for line in code.splitlines()}
    commands = [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"python \w+_gpu\.py", line)]
    scripts = {path.name: import_script(path) for path in shipped_scripts().values()}
    gatherrl(["copy", "ride"])
    for name, *flags in commands:
        parse_flags(scripts[name], flags)
    assert {name for name, *_ in commands} == set(scripts)


def test_every_flag_that_the_manual_names_exists():
    ours = set(search.flags_in(" ".join(flag for each in sections.flag_sections({}) for flag in each.flags)))
    # Of the tutorials' edits, pip, torchrun, Slurm and our studies. Two pages are about other libraries' flags.
    others = (
        "--help --preset --exclude --only-binary --deps --index --nproc-per-node --nnodes --nodes --requeue "
        "--ntasks-per-node --gpus-per-node --cpus-per-task --rdzv-backend --rdzv-endpoint --rdzv-id"
    )
    for page in (page for page in PAGES if page.name not in ("from-cleanrl.md", "maddpg.md")):
        assert not set(search.flags_in(page.read_text())) - ours - set(others.split()), page


def test_every_message_in_troubleshooting_is_one_that_the_code_gives():
    files = [path for name in ("algos", "benchmark", "envs", "gpu_buffers") for path in (ROOT / name).rglob("*.py")]
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_bytes())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    tables = (DOCS / "troubleshooting.md").read_text().partition("## A run that does not learn")[0]
    messages = [each for cell in re.findall(r"^\| (`.*?`) \|", tables, re.MULTILINE) for each in cell.split("`")[1::2]]
    assert len(messages) > 25
    assert not [piece for message in messages for piece in message.split("…") if piece.strip() not in texts]


def test_the_readmes_links_lead_somewhere():
    """MkDocs checks those of the manual."""
    links = re.findall(r"\]\(([^)#]+)#?([^)]*)\)", (ROOT / "README.md").read_text())
    assert len(links) > 20
    for file, anchor in links:
        assert (ROOT / file).exists()
        assert not anchor or anchor in map(sections.anchor_of, re.findall("#+ (.*)", (ROOT / file).read_text()))


def test_every_guide_starts_with_its_job_and_an_example():
    for page in PAGES[1:]:
        if page.name not in ("reference.md", "topics.md", "changelog.md"):
            _, job, *rest = page.read_text().split("\n\n")
            assert job[0] not in "#|-" and any(block.startswith("```") for block in rest[:7]), page


@pytest.mark.slow
def test_the_first_language_task(capsys):
    (_, code), (_, commands), *_ = code_in(DOCS / "language.md")
    Path("sums.py").write_text(code)
    runpy.run_path("sums.py", run_name="__main__")
    (line,) = (line for line in commands.splitlines() if line.startswith("python grpo"))
    flags = [*line.split()[2:], f"--model={tiny_model()}", "--total-timesteps=32"]
    assert grpo_lm_gpu.main(parse_flags(grpo_lm_gpu, flags))["eval_episodes"] == 40


def test_the_generated_pages_are_current():
    remedy = "Run: python -m gpu_benchmark.studies.manual"
    assert (DOCS / "reference.md").read_text() == manual.reference(), remedy
    assert (DOCS / "llms.txt").read_text() == manual.page_list(), remedy


@pytest.mark.parametrize("path", sorted((ROOT / "tests").glob("released_interface*.json")), ids=lambda path: path.name)
def test_the_reference_has_every_pinned_name(path):
    page, pinned = (DOCS / "reference.md").read_text(), read_json(path)
    for package, names in pinned["packages"].items():
        part = page.partition(f"\n## {package}\n")[2].partition("\n## ")[0]
        assert all(f"\n### {name}\n" in part for name in names)
    assert all(f"`{name}`" in page for name in pinned["scripts"])
    assert all(f"### gatherrl {name}\n" in page for name in pinned["commands"])
