import csv
import io
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from support import train

import gpu_envs
from gpu_benchmark.studies.record.epidemic_rules import best_rules, returns_of
from gpu_envs import EnvError
from gpu_envs.builtin.science.epidemic_economy import COMPARTMENTS
from gpu_envs.builtin.science.regions import parse_regions, read_regions

pytestmark = pytest.mark.usefixtures("without_export")

PLAIN = "name,population,r0,fatality\nZürich,1605508,2.5,0.008\nUri,37317,1.75,0.01\n"


def make(num_envs=1, text=None, **kwargs):
    if text:
        Path("regions.csv").write_text(text, encoding="utf-8")
    env = gpu_envs.make("epidemic_economy", num_envs, regions=text and "regions.csv", **kwargs)
    return env, env.reset(seed=1)[1]


def act(env, level, subsidy=0):
    return env.step(torch.tensor([[level] * env.count + [subsidy]] * env.num_envs))


def test_people_are_conserved_over_540_days():
    env, info = make(3)
    assert len(env.agents) == 52 and env.agents.teams[-2:] == ("region", "planner")
    for day in range(1, 541):
        people = torch.stack([env.state[name] for name in COMPARTMENTS])
        assert (people >= 0).all() and (people.sum(0) - 1).abs().max() < 1e-5
        _, reward, terminated, _, info = env.step((torch.rand(3, 52, 10) * info["action_mask"]).argmax(2))
        assert terminated.tolist() == [day == 540] * 3 and (reward <= 0).all()
    assert (people[:, 0].max(1).values[2:] > 1e-3).all()


def test_an_unchecked_outbreak_has_the_sir_final_size():
    env, _ = make(travel=0, vaccine_day=10**6, days_per_step=90, max_days=990)
    at_first = env.state["susceptible"][0].tolist()
    for _ in range(10):
        act(env, 0)
    for r0, first, last in zip(env.regions.values["r0"], at_first, env.state["susceptible"][0], strict=True):
        spared = brentq(lambda s, r0, first: math.log(first / s) - r0 * (1 - s), 1e-6, 0.9, args=(r0, first))
        assert last.item() == pytest.approx(spared, rel=1e-4)


def test_a_day_by_hand():
    text = "name,population,r0,fatality,job_loss,vaccination,life_years\nA,3,2,0.01,0.3,0.005,20\nB,1,2,0,0,0,0"
    env, _ = make(text=text, delay=0, travel=0.2, vaccine_day=0)
    env.state["susceptible"][0], env.state["infected"][0] = torch.tensor([0.94, 1]), torch.tensor([0.06, 0])
    reward = act(env, 9, 9)[1][0].tolist()
    infections = 0.94 * (1 - math.exp(-0.2 * 0.2 * (0.8 * 0.06 + 0.2 * 0.045)))
    deaths = 0.006 * 0.01 * 1.5
    expected = [0.94 - infections - 0.005, 0.054 + infections, 0.006 - deaths, 0.005, deaths]
    assert [env.state[name][0, 0].item() for name in COMPARTMENTS] == pytest.approx(expected, rel=1e-5)
    loss = 365 * 20 * deaths + 1 - (1 - 0.15 / 30) * 0.97 + 0.04
    assert reward == pytest.approx([-loss, -0.04, -0.75 * loss - 0.01], rel=1e-5)


def test_stringency_bites_after_the_delay_and_costs_at_once():
    (locked, _), (free, _) = make(), make()
    for day in range(1, 17):
        act(locked, 9), act(free, 0)
        assert torch.equal(locked.state["infected"], free.state["infected"]) == (day <= 14)
        assert (locked.state["unemployed"] > 0).all() and not free.state["unemployed"].any()
    assert (locked.state["infected"] < free.state["infected"]).all()


def test_masks_hold_stringency_for_28_days_and_the_subsidy_for_90():
    env, info = make()
    changes = {0: [], -1: []}
    for day in range(185):
        before = torch.cat([env.state["level"], env.state["subsidy"]], 1)[0]
        mask, info = info["action_mask"][0], env.step((before[None] + 1) % 10)[4]
        changed = torch.cat([env.state["level"], env.state["subsidy"]], 1)[0] != before
        assert torch.equal(mask.sum(1), torch.where(changed, 10, 1)) and mask[range(52), before].all()
        for agent, days in changes.items():
            days += [day] * bool(changed[agent])
    assert changes == {0: list(range(0, 185, 28)), -1: [0, 90, 180]}


def test_longer_steps_and_the_tuned_rules_play_the_same_days():
    def constant(obs):
        return torch.tensor([[4] * 51 + [7]] * len(obs))

    scores = gpu_envs.evaluate(constant, "epidemic_economy", 2, env_kwargs={"days_per_step": 10}).summary()
    assert scores["episodic_length"] == 54 and 0 < scores["dead"] < 0.02
    daily = returns_of([(0.0, 0, 0, 0), (1.0, 9, 4, 7), (0.0, 4, 0, 7)], {}, 2)
    assert daily[1:] == pytest.approx([scores["episodic_return"]] * 2, rel=1e-5) and daily[0] < daily[1]


@pytest.mark.slow
def test_mappo_beats_the_tuned_rules():
    Path("regions.csv").write_text("name,population,r0,life_years\nA,1,2,10\nB,2,3,40\nC,1,2.5,25\n")
    result = train(
        "mappo_gpu", "--preset epidemic --env-kwargs regions=regions.csv --total-timesteps 17280", quick=False
    )
    rules = best_rules({"regions": "regions.csv"}, result["eval_episodes"])
    assert result["eval_return"] > rules["threshold"][0] > rules["constant"][0]


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode(),
        PLAIN.replace("\n", "\r").encode(),
        "sep=;\nName;Population;R0;Fatality\nZürich;1.605.508;2,5;0,8%\nUri;37.317;1,75;1\xa0%\n;;;\n".encode(),
        'Cantons,,,\n\nFatality, Name ,R0,Population,\n.008,Zürich,2.5,"1,605,508",\n\n1E-2,Uri,1.75,37’317\n'.encode(),
    ],
)
def test_regions_as_spreadsheets_save_them(data):
    Path("regions.csv").write_bytes(data)
    regions = read_regions("regions.csv")
    values = [regions.values[name].tolist() for name in ("population", "r0", "fatality", "life_years")]
    assert regions.names == ("Zürich", "Uri") and values == [[1605508, 37317], [2.5, 1.75], [0.008, 0.01], [25, 25]]


@given(st.lists(st.tuples(st.integers(1, 10**9), st.integers(0, 2000)), min_size=1), st.sampled_from(",;\t"), st.data())
def test_any_regions_come_back_in_either_notation(regions, separator, data):
    marks = str.maketrans(".,", data.draw(st.sampled_from([".,", ",.", ", "])))
    text = io.StringIO()
    rows = [
        (f'"A"; b, {i} (region)', f"{p:,}".translate(marks), f"{r / 100}".translate(marks))
        for i, (p, r) in enumerate(regions)
    ]
    csv.writer(text, delimiter=separator).writerows([("name", "population", "r0"), *rows])
    values = parse_regions(text.getvalue()).values
    assert list(zip(values["population"], values["r0"], strict=True)) == [(p, r / 100) for p, r in regions]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace("0.01", "1"), "line 3, fatality is '1', and must be a number from 0 to 0.3, or a percentage"),
        (PLAIN.replace("1.75", ""), "line 3, r0 is ''"),
        (PLAIN.replace("1.75", "nan"), "line 3, r0 is 'nan'"),
        (PLAIN.replace("37317", "-5"), "line 3, population is '-5'"),
        (PLAIN.replace("37317", "37,317"), "line 3 has more cells"),
        (PLAIN.replace("Uri", "zürich"), "on line 2 and again on line 3"),
        (PLAIN.replace("Uri", ""), "line 3 has no name"),
        (PLAIN.replace("fatality", "Fatality (%)"), "Name it `fatality`"),
        (PLAIN.replace("fatality", "R0"), "two columns `r0`"),
        (PLAIN.replace("population", "people"), "headings `name` and `population`"),
        ("name,population\n", "no region under"),
        ("name,population\nA,1.000\n", "may be 1 or 1000"),
    ],
)
def test_doubtful_regions_are_refused_by_line(text, message):
    with pytest.raises(EnvError, match=f"regions.csv: .*{message}"):
        make(text=text)


def test_a_total_and_a_column_of_words_are_left_out():
    env, _ = make(text="name,population,capital\nA,5,X\nB,15,Y\nTotal,20,\n")
    assert env.weight.tolist() == [0.25, 0.75]


@pytest.mark.parametrize("kwargs", [{"days_per_step": 7}, {"delay": 29}, {"travel": 2}, {"regions": "none.csv"}])
def test_bad_arguments_are_named(kwargs):
    with pytest.raises(EnvError, match=next(iter(kwargs))):
        gpu_envs.make("epidemic_economy", **kwargs)
