"""`evaluate` with a rival, a sweep, a record and a page."""

import csv
import itertools
import json

import gymnasium
import numpy as np
import pytest
from fake_envs import Counter
from fake_teams import Relay
from gymnasium.spaces import Box, Dict
from scipy import stats

import upswing
from upswing.analysis.comparison_page import chosen_episodes
from upswing.analysis.comparison_plots import usual_range
from upswing.analysis.paired import verdict
from upswing.cli import main as cli
from upswing.core.spaces import Layout
from upswing.inference.grid import parse_grid
from upswing.networks.layers import Builder
from upswing.settings.run import NetworkSettings
from upswing.storage.config_file import write_config


class Target(gymnasium.Env):
    """Two steps, each costing `gain` times the distance from a random goal, and `rent`. An action over 0.9 ends it."""

    observation_space = Dict({"goal": Box(0, 1, (1,)), "grid": Box(0, 1, (1, 2), np.float64)})
    action_space = Box(-1, 1, (1,))

    def __init__(self, gain=1.0, rent=0.0, seeded=True):
        self.gain, self.rent, self.seeded = gain, rent, seeded

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.seeded else None)
        self.seen, self.time = {"goal": self.np_random.random(1, np.float32), "grid": self.np_random.random((1, 2))}, 0
        return self.seen, {}

    def step(self, action):
        self.time += 1
        error = abs(float(action[0]) - float(self.seen["goal"][0]))
        info = {"error": error} | ({"<b>last": 1} if self.time == 2 else {})
        return self.seen, -self.gain * error - self.rent, action[0] > 0.9, self.time == 2, info


def half(observation):
    return observation["goal"] / 2


def idle(observation):
    return [0.0]


def rash(observation):
    return [1.0]


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_command_pairs_the_episodes(capsys):
    words = ["evaluate", f"{__file__}:half", "--env", f"{__file__}:Target", "--against", f"{__file__}:idle"]
    assert cli.run([*words, "--episodes", "12", "--json", "--sweep", "gain=1,2"]) == 0
    result = json.loads(capsys.readouterr().out)
    ours, theirs = np.array(result["returns"]), np.array(result["against"]["returns"])
    np.testing.assert_allclose(2 * ours, theirs)
    low, high = stats.ttest_rel(ours, theirs).confidence_interval()
    assert result["difference"] == pytest.approx({"mean": -ours.mean(), "ci_low": low, "ci_high": high})
    assert result["info"] == pytest.approx({"error": -ours.mean() / 2, "<b>last": 1})
    assert result["verdict"].startswith("half is 50% better than idle:") and result["verdict"].endswith("episodes.")
    assert (result["worst"], result["worst_against"]) == ({"gain": 2}, {"gain": 1})


@pytest.mark.parametrize(
    ("ours", "theirs", "start"),
    [
        ([9, 8.9, 9.1], [10, 10, 10], "a is 10% worse than b: mean return 9 against 10, a difference of −1 (95%"),
        ([2, 0, 3], [1, -1, 2], "a is better than b:"),
        ([1, 2, 4], [2, 1, 3], "There is no clear difference"),
        ([1, 2], [1, 2], "There is no difference"),
        ([2], [1], "One episode cannot show"),
    ],
)
def test_verdicts(ours, theirs, start):
    assert verdict("a", "b", ours, theirs).startswith(start)


def test_the_verdict_warns_of_terminations_and_of_an_env_that_ignores_its_seed():
    result = upswing.evaluate(rash, Target, 4, against=idle, env_kwargs={"rent": 9, "seeded": False})
    assert "rash terminated in 4 of 4 episodes, and idle in 0. Returns are negative" in result.verdict
    assert "pairing gains nothing" in result.verdict
    assert "info.<b>last" in result.describe()


def test_an_env_that_lacks_a_key_of_the_policy_is_refused_with_that_key():
    layouts = Layout.of(Target.observation_space, "observation", ["grid"]), Layout.of(Target.action_space, "action")
    policy = upswing.Policy.create(*layouts, Builder(NetworkSettings(hidden_sizes=(4,)), None))
    with pytest.raises(upswing.UpswingError, match=r"it reads 'grid', which the observation lacks\.$"):
        upswing.evaluate(policy, "Pendulum-v1", 1)


def test_a_rival_reads_its_own_keys_and_the_record_gives_back_every_number(tmp_path):
    layouts = Layout.of(Target.observation_space, "observation", ["grid"]), Layout.of(Target.action_space, "action")
    policy = upswing.Policy.create(*layouts, Builder(NetworkSettings(hidden_sizes=(4,)), None))
    result = upswing.evaluate(half, Target, 11, against=policy, record=tmp_path / "steps.csv")
    assert result.against.returns == pytest.approx([2 * x for x in result.returns])
    rows = rows_of(tmp_path / "steps.csv")
    assert list(rows[0]) == [
        *("episode", "step", "player", "observation.goal", "observation.grid[0, 0]", "observation.grid[0, 1]"),
        *("action", "reward", "terminated", "truncated", "info.<b>last", "info.error"),
    ]
    order = itertools.product(["half", "the rival"], range(11), range(2))
    assert [(x["player"], int(x["episode"]), int(x["step"])) for x in rows] == list(order)
    assert [2 * float(x["reward"]) for x in rows[::2]] == result.returns + result.against.returns
    assert [float(np.float32(x["observation.goal"])) for x in rows[:22:2]] == [-x for x in result.returns]
    assert [(x["truncated"], x["info.<b>last"]) for x in rows[:2]] == [("0", ""), ("1", "1.0")]
    assert rows[-1]["observation.goal"] == ""


def test_an_improved_run_meets_the_controller_that_its_config_names(tmp_path):
    settings = {"env": f"{__file__}:Target", "improve": f"{__file__}:half"}
    layouts = Layout.of(Target.observation_space, "observation"), Layout.of(Target.action_space, "action")
    network = NetworkSettings(hidden_sizes=(4,), improve=settings["improve"])
    upswing.save_policy(upswing.Policy.create(*layouts, Builder(network, None)), tmp_path / "policy.safetensors")
    with pytest.raises(upswing.UpswingError, match="allow-code"):
        upswing.evaluate(tmp_path, Target)
    write_config(tmp_path / "config.toml", settings)
    result = upswing.evaluate(tmp_path, episodes=3)
    assert result.against.name == "half" and result.returns == pytest.approx(result.against.returns)
    assert upswing.evaluate(tmp_path, episodes=1, against="none").against is None


def test_an_endless_episode_is_recorded_once(tmp_path):
    upswing.evaluate(idle, Counter, 2, record=tmp_path / "steps.csv", max_steps=4, env_kwargs={"length": -1})
    rows = rows_of(tmp_path / "steps.csv")
    assert [x["observation"] for x in rows] == ["0.0", "1.0", "2.0", "3.0"] * 2
    assert "player" not in rows[0] and rows[-1]["truncated"] == "1"


def test_a_sweep_outlasts_a_broken_corner_and_the_page_shows_it(tmp_path):
    sweep, page = {"gain": [1, 3, np.inf], "rent": np.array([0, 5])}, tmp_path / "page.html"
    result = upswing.evaluate(half, Target, 11, against=idle, sweep=sweep, report=page, plot=["<b>last"])
    for point, its in result.sweep.played:
        gain, rent = point.arguments.values()
        assert its.returns == pytest.approx([gain * x - 2 * rent for x in result.returns])
    assert result.sweep.worst.arguments == {"gain": 3, "rent": 5}
    assert [bool(point.error) for point in result.sweep.points] == [False] * 4 + [True] * 2
    text = page.read_text(encoding="utf-8")
    assert text.index("half is 50% better than idle") < text.index("<table") and "<b>" not in text
    assert "could not be played at 2 of the 6 points" in text and text.count("<img") == 2
    assert chosen_episodes(result) == {
        "Typical episode": np.argsort(result.returns)[5],
        "Worst episode": np.argmin(result.returns),
    }


def test_a_sweep_names_an_argument_that_does_nothing():
    findings = upswing.evaluate(idle, Counter, 1, sweep=["pay=1,2", "truncate=False,True"]).sweep.findings()
    assert findings[0].startswith("The worst corner is pay=1,") and findings[1:] == [
        "truncate changed no episode's return."
    ]


def test_a_page_needs_no_rival_and_no_trajectories(tmp_path):
    upswing.evaluate("random", Relay, 1, report=tmp_path / "page.html")
    assert "random has a mean return of 10.67" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_runaway_does_not_flatten_the_rest():
    usual = np.random.default_rng(0).uniform(320, 326, 500)
    assert usual_range(usual, usual) == usual_range(np.append(usual, 480), usual) == (usual.min(), usual.max())
    assert usual_range(np.array([400.0, 480.0]), usual) == (400, 480)


def test_sweep_values_are_literals_or_text():
    assert parse_grid(["a=-1,2.5", "b=(1,2),(3,4)", "c=wet,true"]) == {
        "a": [-1, 2.5],
        "b": [(1, 2), (3, 4)],
        "c": ["wet", True],
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sweep": dict.fromkeys("abc", range(10))}, "1,000 points"),
        ({"sweep": ["gain"]}, "NAME=V1,V2"),
        ({"sweep": ["gain=0,5,1,5"]}, "decimals take a point"),
        ({"sweep": ["gian=1,2"]}, "gian"),
        ({"record": "mine.csv"}, "would be lost"),
        ({"report": "mine.html"}, "would be lost"),
        ({"report": "mine.csv"}, "must end in .html"),
        ({"against": "pid.py"}, "pid.py:Name"),
    ],
)
def test_refusals_come_before_any_episode(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine = "episode,step,level,action,reward\n1,0,2,3,4\n"
    for name in ("mine.csv", "mine.html"):
        (tmp_path / name).write_text(mine)
    with pytest.raises(upswing.UpswingError, match=message):
        upswing.evaluate(lambda observation: 1 / 0, Target, **options)
    assert {path.read_text() for path in tmp_path.iterdir()} == {mine}
