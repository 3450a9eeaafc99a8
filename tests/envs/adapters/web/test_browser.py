import os
import time
from pathlib import Path

import psutil
import pytest
import torch
from web_support import has_browser

import gpu_envs
from gpu_algos.gigpo_gpu import Args, Policy
from gpu_envs import EnvError
from gpu_envs.adapters.web.browser import process
from gpu_envs.adapters.web.page_features import KINDS, mentions

EXACT_MENTION = len(KINDS) + 14


def test_mentions_are_of_whole_words():
    instruction = 'Click on the "okay" button.'
    assert mentions("okay", instruction) == (1, 1, 1, 14 / 27)
    assert mentions("Okay", instruction)[:3] == (0, 1, 1)
    assert mentions("ok", instruction) == mentions("", instruction) == (0, 0, 0, 0)
    assert mentions("red button", instruction)[:3] == (0, 0, 0.5)


def test_the_sandbox_is_off_only_for_root(monkeypatch):
    monkeypatch.setenv("GATHERRL_CHROMIUM", "sh")
    for user in (0, 1000):
        monkeypatch.setattr(os, "geteuid", lambda user=user: user)
        assert process.launch_options()["chromium_sandbox"] == (user != 0)


def test_what_is_missing_is_named(monkeypatch):
    with pytest.raises(EnvError, match="Did you mean click-button"):
        gpu_envs.make("miniwob:click-buton")
    monkeypatch.setenv("GATHERRL_CHROMIUM", "/no/browser")
    with pytest.raises(EnvError, match="GATHERRL_CHROMIUM is /no/browser"):
        gpu_envs.make("miniwob:click-button")
    monkeypatch.delenv("GATHERRL_CHROMIUM")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(EnvError, match="no chromium on PATH"):
        gpu_envs.make("miniwob:click-button")


@pytest.mark.slow
@pytest.mark.skipif(not has_browser, reason="needs Chromium")
def test_a_real_browser():
    env = gpu_envs.make("miniwob:click-checkboxes", 4, max_episode_steps=8)
    opened = env.simulators.world.browser
    family = psutil.Process(opened.driver.get_pid()).children(recursive=True)
    try:
        obs, info = env.reset(seed=1, options={"group_size": 2})
        assert not torch.equal(obs[0], obs[2]) and torch.equal(info["action_mask"], obs.any(2))
        assert env.render().shape == (210, 160, 3) and env.render().std() > 20

        policy, mask = Policy(env, Args(row_actions=True)), info["action_mask"]
        torch.testing.assert_close(policy.logits(obs.flip(1), mask.flip(1)).flip(-1), policy.logits(obs, mask))

        # A masked click does nothing, so only the step limit ends these. The page's own limit is out of reach.
        for step in range(8):
            _, reward, terminated, truncated, info = env.step(torch.full((4,), 23))
            assert not reward.any() and not terminated.any() and truncated.tolist() == [step == 7] * 4
        assert torch.equal(info["final_obs"], obs)
        limit = opened.run(env.simulators.world.tabs[0].page.evaluate("frames[0].core.EPISODE_MAX_TIME"))
        assert 1e9 < limit < 2**31

        def scripted(obs):
            """The first box that is named and not ticked, and then the button."""
            wanted = obs[..., KINDS.index("INPUT_checkbox")] * obs[..., EXACT_MENTION] * (1 - obs[..., len(KINDS) + 5])
            return (2 * wanted + obs[..., KINDS.index("BUTTON")]).argmax(1)

        good = gpu_envs.evaluate(scripted, "miniwob:click-checkboxes", 5)
        assert good.returns.tolist() == good.scores["success"].tolist() == [1] * 5 and good.lengths.max() > 1
        hasty = gpu_envs.evaluate(lambda obs: obs[..., 0].argmax(1), "miniwob:click-checkboxes", 5)
        assert torch.equal(hasty.scores["success"] == 1, good.lengths == 1)
        assert torch.equal(env.reset(seed=1, options={"group_size": 2})[0], obs)
    finally:
        env.close()
    due = time.monotonic() + 30
    while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family):
        assert time.monotonic() < due
        time.sleep(0.05)
    assert family and not Path(opened.folder).exists()
