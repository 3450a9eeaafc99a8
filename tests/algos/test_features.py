"""What a script's SUPPORTS and Args say is true, siblings agree, and the docs say the same."""

import pytest
from gymnasium import spaces
from probe import ACTIONS, TEAMS, probe_flags
from support import ROOT, SCRIPTS, closed_over, has_flag, module_of, rows, set_up, train

from gpu_buffers.run import RunError

pytestmark = pytest.mark.usefixtures("probe", "without_export")
PPO_SCRIPTS = [script for script in SCRIPTS if "ppo" in script]
PPO_FLAGS = ["--norm-obs", "--norm-reward", "--norm-adv", "--clip-vloss", "--initial-log-std"]
CONTINUOUS_TEAM = "--env-id simple_spread --env-kwargs continuous_actions=True"
FLAGS = {"`--n-step`": "--n-step", "`--her`": "--her", "`--buffer-on-cpu`": "--buffer-on-cpu"}


def takes(supports, actions):
    kind = type(ACTIONS[actions])
    kind = spaces.MultiDiscrete if kind is spaces.Discrete and "team" in supports.agents else kind
    return kind in supports.actions and (actions != "unbounded" or supports.unbounded)


def assert_acts_rightly_or_refuses(script, supported, cause, **changes):
    flags = f"{probe_flags(script, **changes)} --total-timesteps 160 --log-interval 1 --run-dir run"
    if not supported:
        with pytest.raises(RunError, match=cause):
            train(script, flags)
        return
    result = train(script, flags)
    logged = [row for row in rows("run") if "charts/episodic_return" in row]
    assert logged and all(row["charts/episodic_return"] == row["charts/episodic_length"] for row in logged)
    assert result["eval_return"] == 2


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("actions", ACTIONS)
@pytest.mark.parametrize("script", SCRIPTS)
def test_every_action_is_allowed_or_the_environment_is_refused(script, actions, masks):
    supports = module_of(script).SUPPORTS
    supported = takes(supports, actions) and (not masks or (supports.masks and "discrete" in actions))
    assert_acts_rightly_or_refuses(script, supported, "this script needs|action masks", actions=actions, masks=masks)


@pytest.mark.parametrize("agents", TEAMS)
@pytest.mark.parametrize("script", SCRIPTS)
def test_other_numbers_of_agents_are_refused_with_a_script_to_use(script, agents):
    supports = module_of(script).SUPPORTS
    supported = agents == supports.agents or (agents, supports.agents) == ("one team", "teams")
    images = supports.images and supported
    assert_acts_rightly_or_refuses(script, supported, r"use \w+_gpu", teams=TEAMS[agents], images=images)


@pytest.mark.parametrize("script", PPO_SCRIPTS)
def test_ppo_scripts_take_the_same_actions_and_masks(script):
    supports = module_of(script).SUPPORTS
    assert supports.masks and all(takes(supports, actions) for actions in ACTIONS)


def gradients(script, flags):
    """Of an update after others have moved the values."""
    env = "" if module_of(script).SUPPORTS.agents == "one agent" else CONTINUOUS_TEAM
    found = set_up(script, f"{env or '--env-id Pendulum-v1'} --learning-rate 0.03 --clip-coef 0.05 {flags}")
    for _ in range(closed_over(found["update"])["rollout"].num_steps):
        found["collect"]()
    found["prepare"]()
    return [found["update"]() for _ in range(4)][-1]["losses/grad_norm"].tolist()


@pytest.mark.parametrize("script", PPO_SCRIPTS)
def test_each_flag_that_ppo_scripts_share_changes_the_gradient_or_is_refused(script):
    usual, args = gradients(script, ""), module_of(script).Args()
    assert gradients(script, "") == usual
    for flag in PPO_FLAGS:
        flag = "--norm-value" if (script, flag) == ("mappo_rnn_gpu", "--norm-reward") else flag
        default = getattr(args, flag[2:].replace("-", "_"))
        changed = f"{flag} {not default if isinstance(default, bool) else default - 1}"
        if flag == "--norm-obs" and module_of(script).SUPPORTS.images:
            with pytest.raises(RunError, match="--norm-obs is for vectors"):
                gradients(script, changed)
        else:
            assert gradients(script, changed) != usual, flag


def features_of(script):
    supports = module_of(script).SUPPORTS
    ticks = {
        "Masks": supports.masks,
        "Images": supports.images or supports.optional_images,
        **{title: has_flag(script, flag) for title, flag in FLAGS.items()},
        "torchrun": "distributed=True" in (ROOT / "algos" / f"{script}.py").read_text(),
    }
    words = {"Script": f"`{script}`", "Agents": supports.agents, "Actions": supports.actions_in_words()}
    return words | {title: "yes" * tick for title, tick in ticks.items()}


def test_the_docs_table_is_what_the_scripts_say():
    features = [features_of(script) for script in SCRIPTS]
    lines = [features[0].keys(), ["---"] * len(features[0]), *(each.values() for each in features)]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    assert f"\n\n{table}\n" in (ROOT / "docs" / "README.md").read_text(), f"docs/README.md must have\n\n{table}"
