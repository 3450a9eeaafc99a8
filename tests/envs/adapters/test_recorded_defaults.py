"""`env.kwargs` is written to run folders, so it holds no default that could be a secret."""

import gpu_envs

PLANT = """
import gymnasium

class Plant(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, server="https://me:abc@plant", apiKey=123, db_password=7, token=None, size=3, max_tokens=9,
                 noisy=False, seed_file=None, region="north"):
        pass
"""


def test_an_outside_constructors_texts_and_secrets_are_not_recorded(tmp_path):
    (tmp_path / "plant.py").write_text(PLANT)
    recorded = gpu_envs.make(f"{tmp_path}/plant.py:Plant", region="south").kwargs
    assert recorded == {"size": 3, "max_tokens": 9, "noisy": False, "seed_file": None, "region": "south"}


def test_a_built_in_environments_texts_are_recorded():
    assert isinstance(gpu_envs.make("simple_spread").kwargs["knn_mode"], str)
