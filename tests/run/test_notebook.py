"""From Python: simulators as objects, presets, and a policy for the simulator's own observations."""

import functools
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from jupyter_client.manager import KernelManager
from mpe2 import simple_speaker_listener_v4
from support import read_json, train

import gpu_envs
from gpu_algos import ppo_gpu
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.loading import load_policy
from gpu_buffers.run import RunError
from gpu_envs.adapters.host.observations import Observations
from gpu_envs.controllers import Controller
from gpu_envs.interface import OwnSpaces
from gpu_envs.interface.reading import USUAL
from gpu_envs.objects import id_of

SMALL = {"total_timesteps": 64, "num_envs": 4, "num_steps": 8, "eval_episodes": 2, "execution": "eager"}
SIMULATOR = """
import gymnasium, numpy as np
from gymnasium import spaces
PRIZE = 1.0

class Crane(gymnasium.Env):
    def __init__(self, reach=1.0):
        self.observation_space = spaces.Dict({"arm": spaces.Box(-9, 9, (2,)), "load": spaces.Discrete(3)})
        self.action_space = spaces.Dict({"grip": spaces.Discrete(2), "move": spaces.Box(-reach, reach, (2,))})

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return {"arm": self.np_random.uniform(-1, 1, 2).astype(np.float32), "load": 2}, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        reward = PRIZE * action["grip"] + action["move"][0]
        return {"arm": action["move"], "load": self.time % 3}, reward, False, self.time == 4, {}

def by_name(obs):
    return {"grip": obs["load"] == 2, "move": np.full((len(obs["arm"]), 2), 0.5)}

def one_at_a_time(obs):
    return {"grip": 1 if obs["load"] == 2 else 0, "move": [0.5, 0.5]}

class Counting:
    steps = 0

    def __call__(self, obs):
        self.steps += 1
        return {"grip": int(self.steps <= 2), "move": [0.5, 0.5]}
"""
TRAINING = f"""
from gpu_algos import ppo_gpu
from gpu_benchmark.loading import load_policy
result = ppo_gpu.main(ppo_gpu.Args(env_id=Crane, preset="short", run_dir="run", **{SMALL | {"execution": "auto"}}))
policy, crane = load_policy("run"), Crane()
crane.step(policy(crane.reset()[0]))
"""
COMPILED = """
import gpu_envs

class Line(gpu_envs.CompiledEnv):
    max_episode_steps = 5
    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)

    def reset(self):
        self.x = 0.0

    def step(self, action):
        self.x += PRIZE
        return self.x, False

    def observe(self, obs):
        obs[0] = self.x

assert gpu_envs.evaluate(lambda obs: obs[:, 0].long() * 0, Line, 2).returns.tolist() == [15 * PRIZE] * 2
"""


def defined(source=SIMULATOR):
    exec(source, names := {"__name__": "__main__"})
    return names["Crane"]


def trained(env_id, **flags):
    return ppo_gpu.main(
        ppo_gpu.Args(env_id=env_id, progress=False, verdict=False, **SMALL | {"run_dir": "run"} | flags)
    )


@pytest.mark.slow
def test_in_a_real_kernel_where_cells_run_twice(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / ".jupyter"))
    (manager := KernelManager(transport="ipc", ip=".kernel")).start_kernel(cwd=tmp_path)
    (client := manager.client()).start_channels()
    client.wait_for_ready(60)

    def error_of(cell):
        reply = client.execute_interactive(cell, timeout=120, output_hook=lambda message: None)["content"]
        return reply.get("evalue")

    try:
        workers = "gpu_envs.make(Crane, 2, worker_processes=1).close()"
        for cell in (SIMULATOR, TRAINING, SIMULATOR, TRAINING, COMPILED, COMPILED, workers, "PRIZE = 1.5", COMPILED):
            assert error_of(cell) is None
        assert "began with other settings" in error_of(TRAINING)
        assert error_of(TRAINING.replace('"run"', '"again"')) is None
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert read_json("run/result.json")["env_steps"] == 64 and read_json("run/config.json")["args"]["preset"] == "short"


@pytest.mark.parametrize("form", [lambda cls: cls, lambda cls: cls(), lambda cls: lambda: cls(), functools.partial])
def test_a_class_an_instance_or_a_factory(form, without_export):
    assert trained(form(defined()))["eval_length"] == 4
    assert read_json("run/config.json")["args"]["env_id"].startswith("python:")


def test_an_id_follows_the_code_and_the_values_but_not_the_cell():
    same = [id_of(defined(source)) for source in (SIMULATOR, "\n# again\n" + SIMULATOR)]
    edits = [
        ("PRIZE = 1.0", "PRIZE = 2.0"),
        ("== 4", "== 5"),
        ("reach=1.0", "reach=2.0"),
        ('+ action["m', '- action["m'),
    ]
    others = [id_of(defined(SIMULATOR.replace(*edit))) for edit in edits]
    others += [
        id_of(form(reach)) for reach in (2, 3) for form in (defined(), lambda x: functools.partial(defined(), x))
    ]
    assert len(set(same)) == 1 and len({*same, *others}) == 9


@pytest.mark.parametrize(
    "cell",
    [
        "@np.vectorize\ndef cost(x): return 1 * x",
        "@functools.lru_cache\ndef cost(x): return 1 * x",
        "class cost:\n    @functools.cached_property\n    def a(self): return 1",
        "class Plant:\n    def f(self): return 1\ncost = Plant().f",
        "cost = types.SimpleNamespace(f=lambda: 1)",
        "cost = np.random.default_rng(1)",
        "cost = np.ones(3) * 1",
        "class A(gymnasium.Env): a = 1\ngymnasium.register('Cell-v0', A)\ndef cost(): return gymnasium.make('Cell-v0')",
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_id_follows_what_a_cell_reaches(cell):
    head, tail = "import functools, types, gymnasium, numpy as np\n", "\ndef Crane(): return cost"
    first, again, edited = (id_of(defined(head + cell.replace("1", digit) + tail)) for digit in "112")
    gymnasium.registry.pop("Cell-v0", None)
    assert first == again != edited


def test_a_new_run_has_the_file_as_it_is_now(without_export):
    for prize in (0, 100):
        Path("crane.py").write_text(SIMULATOR.replace('PRIZE * action["grip"] + action["move"][0]', str(prize)))
        assert trained("crane.py:Crane", run_dir=str(prize))["eval_return"] == 4 * prize


def test_what_can_be_imported_is_named_so_that_another_process_finds_it():
    assert id_of(simple_speaker_listener_v4.raw_env).endswith("simple_speaker_listener:raw_env")
    Path("crane.py").write_text(SIMULATOR)
    assert id_of(gpu_envs.sources.find("crane.py:Crane")[0]) == f"{Path('crane.py').resolve()}:Crane"


def test_what_cannot_work_is_refused(monkeypatch):
    for given, message in [
        (gpu_envs.make("CartPole-v1"), "fixed number of copies"),
        (gymnasium.make("InvertedPendulum-v5"), "lose what has been set on it"),
        (3, "An environment is an id"),
    ]:
        with pytest.raises(gpu_envs.EnvError, match=message):
            trained(given)
    trained(defined())
    monkeypatch.setattr("gpu_envs.objects.OBJECTS", {})
    with pytest.raises(SystemExit, match="only that process had"):
        gatherrl(["eval", "run"])


def test_a_preset_yields_to_any_flag_that_is_given():
    args = ppo_gpu.Args(preset="reaction", ent_coef=ppo_gpu.Args.ent_coef, env_kwargs={"a": 1})
    assert (args.gamma, args.ent_coef, args.env_kwargs) == (0.999, 0.003, {"random_starts": 0.9, "a": 1})
    with pytest.raises(RunError, match="There is no preset 'fast'"):
        ppo_gpu.Args(preset="fast")


def test_a_policy_takes_and_gives_the_simulators_own_form():
    trained(Crane := defined())
    policy, crane = load_policy("run"), Crane()
    obs = crane.reset(seed=0)[0]
    flat = policy(torch.tensor([[*obs["arm"], 0, 0, 1]]))[0]
    action = policy(obs)
    assert action["grip"] == flat[:2].argmax() and type(action["grip"]) is int and crane.step(action)
    assert action["move"].tolist() == flat[2:].tolist() == policy(np.array([*obs["arm"], 0, 0, 1]))["move"].tolist()
    batch = policy({"load": torch.tensor([2, 0, 1]), "arm": torch.tensor(obs["arm"]).repeat(3, 1)})
    assert batch["grip"].shape == (3,) and torch.allclose(batch["move"][0], flat[2:])
    with pytest.raises(RunError, match=r"shape \(5,\), or a batch"):
        policy(np.zeros(4))


def test_one_observation_a_discrete_one_and_masks():
    trained(
        f"gym:{max(name for name in gymnasium.registry if name.startswith('Taxi'))}",
        env_kwargs={"max_episode_steps": 3},
    )
    policy, only = load_policy("run"), np.eye(6, dtype=np.int8)
    assert policy(17, action_mask=only[4]) == 4 and policy(np.array([1, 2]), only[[3, 5]]).tolist() == [3, 5]
    with pytest.raises(RunError, match="action_mask="):
        policy(17)


def test_a_recurrent_policy_keeps_its_memory_until_reset():
    train("ppo_rnn_gpu", "--env-id Pendulum-v1 --run-dir run")
    policy, obs = load_policy("run"), np.float32([1, 0, 0.5])
    first, second = policy(obs), policy(obs)
    _, hidden = policy(torch.tensor(obs)[None], policy.extra_inputs["hidden"][None])
    assert first.shape == (1,) and first != second == policy(torch.tensor(obs)[None], hidden)[0][0].numpy()
    with pytest.raises(RunError, match=r"reset\(\)"):
        policy(np.stack([obs, obs]))
    policy.reset()
    policy(both := np.stack([obs, obs])), policy.reset([True, False])
    np.testing.assert_allclose(policy(both), [first, second], rtol=1e-4)


def test_a_team_plays_its_own_simulator_as_it_was_scored():
    env_id = "pettingzoo:mpe2.simple_speaker_listener_v4"
    train("mappo_gpu", f"--env-id {env_id} --total-timesteps 40 --run-dir run")
    policy, ours, theirs = load_policy("run"), gpu_envs.make(env_id), simple_speaker_listener_v4.parallel_env()
    obs = theirs.reset(seed=gpu_envs.randomness.draw_seeds(np.random.default_rng(0), 1, 1)[0])[0]
    actions = policy(obs)
    assert list(actions.values()) == policy(ours.reset(seed=0)[0])[0].tolist() and theirs.step(actions)
    assert list(policy({"listener_0": obs["listener_0"]})) == ["listener_0"]


@pytest.mark.parametrize("episodes", [1, 2, 3])
@pytest.mark.parametrize("controller", ["by_name", "one_at_a_time", "Counting"])
def test_a_controller_with_dicts_is_scored(controller, episodes, capsys):
    Path("crane.py").write_text(SIMULATOR)
    gatherrl(f"eval crane.py:{controller} --env-id crane.py:Crane --episodes {episodes}".split())
    assert "return: 4.00" in capsys.readouterr().out


@pytest.mark.parametrize("batch", [1, 2, 3])
@pytest.mark.parametrize("seen", [spaces.Box(-9, 9, (2,)), spaces.Tuple([spaces.Box(-9, 9, (1,))] * 2)])
def test_a_controller_that_picks_an_entry_by_position_never_gets_a_row(seen, batch):
    Path("rule.py").write_text("def act(obs): return obs[1]")
    env = SimpleNamespace(
        single_action_space=(taken := spaces.Box(-9, 9, (1,))), info_shapes={}, agents=None, turn_players=()
    )
    env.own_spaces, env.observation_parts = [OwnSpaces(None, seen, taken)], Observations(seen, USUAL).parts
    obs = torch.arange(2.0 * batch).view(batch, 2)
    assert Controller("rule.py:act", env, 0)(obs).equal(obs[:, 1:])
