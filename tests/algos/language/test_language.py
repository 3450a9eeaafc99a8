import ast
import dataclasses
import json
import math
import shlex
import shutil
import signal
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from language_models import tiny_model
from support import ROOT, read_json, rows

import gpu_envs
from gpu_algos import gigpo_gpu, grpo_lm_gpu
from gpu_algos.grpo_lm_gpu import Args, Policy, advantages_of_turns, kl_penalty, trust_weight
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.capture import identical
from gpu_benchmark.commands.scripts import import_script
from gpu_benchmark.loading import load_policy, load_runs
from gpu_buffers.run import Run, RunError, parse_args
from gpu_envs import EnvError, Turn
from gpu_envs.builtin.games.tool_choice import TEMPLATES, TRAINING_TEMPLATES

SIM = f"{ROOT}/tests/language_models.py"
SMALL = "--num-envs 8 --group-size 4 --total-timesteps 48 --max-new-tokens 3 --eval-episodes 8 --log-interval 1"


def train(flags, small=True):
    own = f"--model {tiny_model()} --env-id {SIM}:Repeat --learning-rate 0.01 {SMALL}" if small else ""
    argv = shlex.split(f"--device cpu --no-progress {own} {flags}")
    return grpo_lm_gpu.main(parse_args(Args, grpo_lm_gpu.PRESETS, argv))


def weights(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["state"]["policy"]


def episode(*states, reward):
    return [*map(Turn, states), Turn("end", reward=reward)]


def test_it_is_a_script_like_the_others():
    def functions(module):
        tree = ast.parse(Path(module.__file__).read_text())
        return {node.name: ast.unparse(node) for node in tree.body if isinstance(node, ast.FunctionDef)}

    assert all(functions(grpo_lm_gpu)[x] == functions(gigpo_gpu)[x] for x in ("relative", "clipped_objective"))
    for name in (field.name for field in dataclasses.fields(Args) if field.type is float):
        for value in (math.nan, math.inf, -1.0):
            with pytest.raises(RunError, match=name.replace("_", "-")):
                grpo_lm_gpu.main(Args(**{name: value}))


def test_advantages_by_hand():
    """In the first group, state x leads to returns of 2 and 0, and y to 4 and 0. The second has no difference."""
    episodes = [episode("x", "y", reward=4), episode("x", "z", "y", reward=0), *[episode("x", reward=9)] * 2]
    args = Args(num_envs=4, group_size=2, gamma=0.5, norm_adv=False)
    assert advantages_of_turns(episodes, args).tolist() == [2, 2, -2, -2, -2, 0, 0]
    assert advantages_of_turns(episodes, dataclasses.replace(args, step_weight=0.5)).tolist() == [
        2.5,
        3,
        -2.5,
        -2,
        -3,
        0,
        0,
    ]
    assert advantages_of_turns(episodes, dataclasses.replace(args, norm_adv=True))[0] == pytest.approx(
        0.5**0.5, rel=1e-5
    )


def test_without_step_penalties_a_late_failure_is_no_better_than_an_early_one():
    episodes = [episode("x", reward=-1), episode("x", "y", reward=-1)]
    args = Args(num_envs=2, group_size=2, gamma=0.5, norm_adv=False, step_weight=1)
    assert advantages_of_turns(episodes, args).tolist() == [-0.25, 0.25, 0]
    assert advantages_of_turns(episodes, dataclasses.replace(args, step_penalties=False)).tolist() == [0, 0, 0]


def test_the_penalty_and_the_trust_weight_by_hand():
    assert kl_penalty(torch.tensor([0.25, 0.5]).log(), torch.tensor(0.5).log()).tolist() == pytest.approx(
        [1 - math.log(2), 0]
    )
    weight = trust_weight(torch.tensor([0, 0.5, -1], requires_grad=True), 0.5)
    assert weight.tolist() == pytest.approx([1, math.exp(-0.5), math.exp(-2)]) and not weight.requires_grad


def test_a_prompt_has_the_history_asked_for_and_only_the_reply_is_scored():
    turns = [Turn("a"), Turn("b", action="A"), Turn("c", action="B")]
    for history, shown in {None: "aAbBc", 1: "bBc", 0: "c", 9: "aAbBc"}.items():
        policy = Policy(None, Args(model=tiny_model(), history=history))
        ((text, step),) = policy.act([turns], torch.Generator())
        assert policy.decode(step.prompt.tokens) == shown and policy.decode(step.replies[0]) == text
        assert len(step.log_prob) == len(step.replies[0]) == len(policy.log_probs_of([step])[0])
    choice = policy.choice([torch.tensor([0.5, 0.5, 0.5]).log(), torch.tensor([1 / 4, 1 / 9]).log()])
    assert choice.exp().tolist() == pytest.approx([0.75, 0.25])


@pytest.mark.parametrize(
    "flags",
    [
        "--max-new-tokens 1",
        "--score-actions --env-kwargs turns=2 listed=True --step-weight 1 --history 0",
        "--score-actions --env-kwargs listed=True --max-staleness 2 --trust-sigma 0.5",
    ],
)
def test_it_learns(flags):
    result = train(f"--num-envs 64 --group-size 8 --total-timesteps 3000 --eval-episodes 40 --run-dir run {flags}")
    kind = "multiple_choice_" * ("--score-actions" in flags)
    assert rows("run")[0][f"charts/{kind}success"] < 0.6 and result[f"eval_{kind}success"] == 1
    assert ("charts/success" in rows("run")[0]) == (not kind)
    assert rows("run")[-1]["charts/policy_lag"] == 2 * ("staleness" in flags)


def test_the_first_update_is_on_the_policy_and_passes_change_no_weight():
    for tokens in (8, 768):
        task = "--score-actions --env-kwargs turns=2 listed=True"
        train(f"--pass-tokens {tokens} {task} --total-timesteps 1 --run-dir {tokens}")
    small, large = (rows(name)[0] for name in ("8", "768"))
    assert (
        small["losses/grad_norm"] == pytest.approx(large["losses/grad_norm"], rel=1e-4)
        and large["losses/grad_norm"] > 0
    )
    assert large["losses/approx_kl"] < 1e-6 and large["losses/base_kl"] < 1e-6


def test_the_penalty_holds_the_policy_near_the_base():
    for coef in (1e-9, 10):
        train(f"--kl-coef {coef} --score-actions --env-kwargs listed=True --total-timesteps 240 --run-dir {coef}")
    assert rows("10")[-1]["losses/base_kl"] < 0.1 * rows("1e-09")[-1]["losses/base_kl"]


def test_a_seed_repeats_with_a_thread_and_a_stopped_run_goes_on_to_the_same_bits():
    class Terminated(Run):
        def end_iteration(self, evaluate=None):
            if self.step >= 24:
                signal.raise_signal(signal.SIGTERM)
            super().end_iteration(evaluate)

    for name, flags in {"a": "", "b": "--max-staleness 2", "c": "--max-staleness 2", "d": "--seed 2"}.items():
        train(f"--env-kwargs listed=True --run-dir {name} {flags}")
    with mock.patch.object(grpo_lm_gpu, "Run", Terminated), pytest.raises(SystemExit):
        train("--env-kwargs listed=True --run-dir resumed")
    assert not Path("resumed/adapter").exists()
    train("--env-kwargs listed=True --run-dir resumed")
    assert identical(weights("a"), weights("resumed")) and rows("a", timeless=True) == rows("resumed", timeless=True)
    assert identical(weights("b"), weights("c")) and not any(identical(weights("a"), weights(x)) for x in "bd")


def test_a_run_is_scored_exported_reported_and_continued(capsys):
    result = train("--env-kwargs listed=True --total-timesteps 800 --eval-episodes 30 --run-dir runs/a")
    scores = {}
    for checkpoint in ("last", "base"):
        capsys.readouterr()
        gatherrl(["eval", "runs/a", "--json", "--checkpoint", checkpoint])
        scores[checkpoint] = json.loads(capsys.readouterr().out)[0]["scores"]["success"]
    assert scores["last"] == result["eval_success"] > scores["base"]
    gatherrl(["eval", "runs/a", "--grid", "turns=1,2"])
    assert "turns=2" in capsys.readouterr().out
    gatherrl(["export", "runs/a", "--checkpoint", "best"])
    assert read_json("runs/a/adapter-best/adapter_config.json")["r"] == 8
    assert identical(dict(load_policy("runs/a").state_dict()), dict(weights("runs/a")))
    train("--env-kwargs listed=True --init-from runs/a --learning-rate 0 --run-dir runs/b")
    assert identical(weights("runs/a"), weights("runs/b")) and len(load_runs("runs").runs) == 2
    with pytest.raises(RunError, match="was trained with --model"):
        train(f"--init-from runs/a --model {tiny_model(max_position_embeddings=64)}")
    for words, cause in {
        "export runs/a --onnx a.onnx": "PEFT adapter",
        "eval runs/a random": "takes no controller",
    }.items():
        with pytest.raises(SystemExit, match=cause):
            gatherrl(words.split())


def test_what_does_not_fit_is_refused_and_leaves_no_folder():
    for flags, cause in {
        "--env-id CartPole-v1": "whose actions are Text",
        "--env-id gym:CartPole-v1": "whose actions are Text",
        "--env-kwargs action_chunk=2": "takes no action_chunk",
        "--model ./missing": "Cannot open the model",
        f"--model {tiny_model(template=None)}": "no chat template",
    }.items():
        with pytest.raises((RunError, EnvError), match=cause):
            train(flags)
    assert not list(Path().iterdir())
    for flags, cause in {
        f"--env-id {SIM}:Unseeded": "use the seed",
        f"--env-id {SIM}:Picture": "takes no images",
        "--env-kwargs padding=3000": "do not fit the context",
    }.items():
        with pytest.raises((RunError, EnvError), match=cause):
            train(flags)
    with pytest.raises(EnvError, match="train it with grpo_lm_gpu"):
        gpu_envs.make("tool_choice")


def test_a_text_environment_keeps_its_time_limit_and_rests_what_has_ended(capsys):
    env = gpu_envs.make_text(f"{SIM}:Picture", 3, turns=5, max_episode_steps=2)
    first, second = env.reset([1, 2])
    env.copies[1].unwrapped.turns = 1
    env.step(["x", env.copies[1].unwrapped.letter]), env.step(["y"])
    assert [(x.action, x.done, x.terminated) for x in first[1:]] == [("x", False, False), ("y", True, False)]
    assert (len(second), second[1].reward, second[1].success, env.playing) == (2, 1, 1, [])
    assert first[0].text == "Which?" and first[0].images[0].shape == (8, 8, 3)
    gatherrl(["check-env", "tool_choice"])
    assert "5 admissible actions" in capsys.readouterr().out


def test_tool_choice_is_evaluated_on_requests_that_training_never_has():
    asked = []
    scores = gpu_envs.evaluate_text(lambda xs: [asked.append(x[0].text) or "Music!" for x in xs], "tool_choice", 500)
    env = gpu_envs.make_text("tool_choice", 2000)
    assert not set(asked) & {each[0].text for each in env.reset(range(2000))}
    assert scores.summary()["success"] == pytest.approx(0.2, abs=0.05)
    env.step(["music or weather"] * 2000)
    assert not any(each[1].reward for each in env.episodes)
    assert all(len(set(each.split("|"))) > TRAINING_TEMPLATES for each in TEMPLATES.values())


@pytest.mark.slow
def test_a_sweep_runs_it_with_wandb(capsys):
    flags = f'model = "{tiny_model()}"\nenv-id = "{SIM}:Repeat"\ntotal-timesteps = 64\neval-episodes = 4'
    Path("lm.toml").write_text(f'scripts = ["grpo_lm_gpu"]\nseeds = 1\n[settings.tiny]\n{flags}\ntrack = true')
    gatherrl(["sweep", "lm.toml", "--dry-run"]), gatherrl(["sweep", "lm.toml"]), gatherrl(["report", "runs"])
    assert list(Path("runs").rglob("adapter_config.json")) and list(Path("runs").rglob("*.wandb"))


@pytest.mark.slow
def test_the_default_model_learns_the_default_task():
    result = train(
        "--preset short --total-timesteps 256 --no-anneal-lr --eval-episodes 50 --log-interval 1 --run-dir run",
        small=False,
    )
    first = rows("run")[0]
    assert first["charts/multiple_choice_success"] < 0.5 and result["eval_multiple_choice_success"] > 0.65
    assert first["losses/approx_kl"] < 1e-6 and "eval_success" in result


@pytest.mark.slow
def test_a_real_vision_model_sees_its_images_and_learns_only_in_its_decoder(capsys):
    flags = f"--score-actions --env-id {SIM}:Picture --env-kwargs listed=True --num-envs 2 --group-size 2"
    flags += " --total-timesteps 2"
    train(f"--model HuggingFaceTB/SmolVLM-256M-Instruct {flags} --eval-episodes 1 --run-dir run", small=False)
    assert "one by one" not in capsys.readouterr().err and rows("run")[0]["losses/approx_kl"] < 1e-6
    assert all("text_model" in name for name in weights("run"))
    policy = load_policy("run")
    pictures = [torch.tensor(colour).byte().repeat(32, 32, 1).numpy() for colour in ([255, 0, 0], [0, 0, 255])]
    assert policy([[Turn("What colour is this?", (x,), ("Red.", "Blue."))] for x in pictures]) == ["Red.", "Blue."]


def test_a_stored_run_scores_as_it_did_and_goes_on(capsys):
    """Written by version 0.2, with its model and simulator beside it. Never regenerate it."""
    zipfile.ZipFile(ROOT / "tests" / "stored_runs" / "format1_grpo_lm_gpu.zip").extractall()
    gatherrl(["eval", "run", "--json", "--trust"])
    (scored,) = json.loads(capsys.readouterr().out)
    assert scored["scores"]["multiple_choice_return"] == read_json("run/result.json")["eval_return"] > 0.9
    held = import_script(Path(shutil.copy("run/script.py", "grpo_lm_gpu.py")))
    for steps, module, extra in ((168, held, ""), (176, grpo_lm_gpu, "--allow-changed-code")):
        flags = f"{Path('run/flags.txt').read_text()} --run-dir run --total-timesteps {steps} {extra}"
        assert module.main(parse_args(module.Args, module.PRESETS, flags.split()))["env_steps"] == steps
        assert f"from step {steps - 8}" in capsys.readouterr().err
