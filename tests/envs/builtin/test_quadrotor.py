"""The quadrotor against closed forms, and beside MuJoCo."""

import math

import numpy as np
import pytest
import torch
from support import train

import gpu_envs
from gpu_envs.builtin.robots import quadrotor as q


def level(count=1, **kwargs):
    """At rest at the goal, with its motors at hover."""
    env = gpu_envs.make("quadrotor", count, dtype=torch.float64, **kwargs)
    env.reset(seed=0)
    state = {name: value.clone() for name, value in env.state.items()}
    for name in ("position", "velocity", "momentum"):
        state[name].zero_()
    state["attitude"].copy_(torch.tensor([1.0, 0, 0, 0]))
    return env, state


def flown(env, state, thrust, steps):
    for _ in range(steps):
        state, reward, terminated = env.transition(state, 2 * thrust / q.MOST_THRUST - 1)
    return state, reward, terminated


def test_it_hovers_at_its_weight_and_succeeds_after_a_second():
    env, state = level(8)
    state, reward, _ = flown(env, state, state["thrust"], 49)
    assert state["position"].abs().max() < 1e-12 and reward.tolist() == pytest.approx([1] * 8)
    assert not env.scores(state)["success"].any()
    assert env.scores(flown(env, state, state["thrust"], 1)[0])["success"].all()
    assert env.observe(state)["sensors"][:, 12].tolist() == pytest.approx([q.GRAVITY] * 8)


def test_it_falls_freely_until_it_is_too_far():
    env, state = level()
    state["thrust"].zero_()
    state, _, terminated = flown(env, state, state["thrust"], 39)
    assert state["position"].tolist() == [pytest.approx([0, 0, -q.GRAVITY * 0.78**2 / 2])] and not terminated
    assert flown(env, state, state["thrust"], 1)[2]


def test_motors_lag_exponentially():
    env, state = level(mass=1, motor_lag=0.05)
    state["thrust"].zero_()
    state = flown(env, state, torch.full((1, 4), 3.0), 5)[0]
    assert state["thrust"].tolist() == [pytest.approx([3 * (1 - math.exp(-2))] * 4)]
    assert state["velocity"][0, 2].item() == pytest.approx(12 * (0.1 - 0.05 * (1 - math.exp(-2))) - 0.1 * q.GRAVITY)


def test_a_tumble_keeps_its_angular_momentum_and_energy():
    env, state = level(16)
    state["momentum"] = 0.03 * torch.randn(16, 3, dtype=torch.float64)

    def conserved(state):
        spin = env.observe(state)["sensors"][:, 9:12]
        in_body = state["factors"] * env.usual_inertia * spin
        return q.rotate(state["attitude"], in_body), (in_body * spin).sum(1), spin

    before, after = conserved(state), conserved(flown(env, state, state["thrust"], 100)[0])
    torch.testing.assert_close(after[0], before[0], atol=1e-12, rtol=0)
    torch.testing.assert_close(after[1], before[1], atol=0, rtol=2e-3)
    assert (after[2] - before[2]).abs().max() > 1  # it has precessed


@pytest.mark.parametrize("seed", range(3))
def test_it_flies_as_mujoco_does(seed):
    import mujoco

    env = gpu_envs.make("quadrotor", dtype=torch.float64)
    obs, _ = env.reset(seed=seed)
    state = {name: value[0].numpy().copy() for name, value in env.state.items()}
    inertia = " ".join(map(str, state["factors"] * q.INERTIA))
    places = [(i, 0.12 * x, 0.12 * y, 0.016 * x * y) for i, (x, y) in enumerate([(1, 1), (-1, 1), (-1, -1), (1, -1)])]
    sites = "".join(f'<site name="m{i}" pos="{x} {y} 0"/>' for i, x, y, _ in places)
    lag = f'dyntype="filter" dynprm="{state["lag"][0]}"'
    motors = "".join(f'<general site="m{i}" gear="0 0 1 0 0 {drag}" {lag}/>' for i, _, _, drag in places)
    model = mujoco.MjModel.from_xml_string(
        '<mujoco><compiler balanceinertia="false"/><option timestep="0.001" integrator="RK4"/><worldbody><body>'
        f'<freejoint/><inertial pos="0 0 0" mass="{state["mass"][0]}" diaginertia="1 1 1"/>{sites}</body></worldbody>'
        f"<actuator>{motors}</actuator></mujoco>"
    )
    model.body_inertia[1] = np.float64(inertia.split())
    data = mujoco.MjData(model)
    mujoco.mj_setConst(model, data)
    data.qpos[:], data.act[:] = [*state["position"], *state["attitude"]], state["thrust"]
    data.qvel[:] = [*state["velocity"], *obs[0, 9:12].tolist()]
    for _ in range(25):
        action = 0.8 * torch.rand(1, 4, dtype=torch.float64) - 0.5
        obs, data.ctrl[:] = env.step(action)[0], 3 * (action[0].numpy() + 1)
        mujoco.mj_step(model, data, nstep=20)
    np.testing.assert_allclose(env.state["position"][0], data.qpos[:3], atol=2e-3)
    np.testing.assert_allclose(env.state["attitude"][0], data.qpos[3:], atol=3e-3)
    np.testing.assert_allclose(obs[0, 9:12], data.qvel[3:], atol=0.02)


def test_each_episode_draws_its_physics_which_only_the_state_shows():
    env = gpu_envs.make("quadrotor", 2000, mass=(0.5, 0.7), max_episode_steps=1)
    obs, info = env.reset(seed=0)
    assert obs.shape == (2000, 17) and torch.equal(info["state"][:, :1], env.state["mass"])
    low, high = info["state"][:, :5].aminmax(dim=0)
    assert low.tolist() == pytest.approx([0.5, 0.8, 0.8, 0.8, 0.02], rel=0.01)
    assert high.tolist() == pytest.approx([0.7, 1.2, 1.2, 1.2, 0.08], rel=0.01)
    assert obs[:, 12].std() < 1e-5 and obs[:, 8].min() > math.cos(math.radians(46))
    later = env.step(torch.zeros(2000, 4))[4]
    assert torch.equal(later["final_state"][:, :5], info["state"][:, :5])
    assert (later["state"][:, 0] != info["state"][:, 0]).float().mean() > 0.99
    assert gpu_envs.make("quadrotor", privileged_keys=None).reset()[0].shape == (1, 26)


@pytest.mark.parametrize("mass", [0, (2, 1), (1, 2, 3), "heavy", math.nan])
def test_bad_physics_are_refused(mass):
    with pytest.raises(gpu_envs.EnvError, match="mass must be"):
        gpu_envs.make("quadrotor", mass=mass)


@pytest.mark.exhaustive
def test_the_preset_learns_to_hold_its_place(without_export):
    assert train("ppo_gpu", "--preset quadrotor", quick=False)["eval_success"] > 0.9
