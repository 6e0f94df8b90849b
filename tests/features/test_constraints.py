"""Training and evaluating under constraints, on a valve that earns its opening a and wears by a²."""

import json

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from light_cycles import LightCycles
from small_runs import same_arrays

import upswing
from upswing.cli import main as cli
from upswing.settings.constraints import parse_constraints
from upswing.storage.metrics import MetricsTable
from upswing.training.scoring import _price

LENGTH, WEAR = 8, "mean(wear) <= 0.25"
SETTINGS = {"num_envs": 4, "rollout_steps": 64, "hidden_sizes": (8,), "eval_every": 0, "report": False}
SETTINGS |= {"tensorboard": False, "progress": False, "learning_rate": "linear:3e-3:0", "epochs": 4, "steps": 16_384}


class JaxValve:
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, key, time, action):
        wear = action[0] ** 2
        info = {"wear": wear, "milliwear": 1024 * wear, "opening": action[0], "broken": jnp.log(3 - time)}
        return time + 1, jnp.ones(1) * time / LENGTH, action[0], False, time + 1 == LENGTH, info


class Valve(gymnasium.Env):
    observation_space, action_space = JaxValve.observation_space, JaxValve.action_space

    def __init__(self, flaw=None):
        self.flaw = flaw

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        info = {"wear": float(action[0]) ** 2, "time": self.time}
        if self.flaw and self.time == 5:
            info = {"missing": {"time": 5}, "nan": {"wear": np.nan}}[self.flaw]
        return np.float32([(self.time - 1) / LENGTH]), float(action[0]), False, self.time == LENGTH, info


class SixValues(Valve):
    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        return observation, reward, info.pop("wear"), False, False, info


class Alternating:
    def reset(self):
        self.sign = -1

    def act(self, observation):
        self.sign *= -1
        return np.float32([0.25 + 0.5 * self.sign])


def train(env, constraints, **settings):
    return upswing.train(env, constraints=constraints, **SETTINGS | settings)


def assert_near_the_best(run):
    """The best opening is 0.5, which earns 4 an episode."""
    assert [one.verdict for one in run.constraints] == ["met"]
    assert 3.6 < run.score <= 4


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(JaxValve, [WEAR], out=tmp_path_factory.mktemp("valve"), report=True)


def test_the_policy_uses_its_bound_and_keeps_it(run):
    assert_near_the_best(run)
    openings = run.policy.act(np.maximum(np.arange(-1, LENGTH - 1), 0)[:, None] / LENGTH)
    assert np.mean(openings**2) == pytest.approx(run.constraints[0].value, rel=1e-4)
    # An episode earns 8·√b under the bound b, whose slope at 0.25 is 8.
    assert 5 < run.constraints[0].price < 12


def test_the_files_hold_the_verdict_and_the_multiplier(run):
    (stored,) = json.loads((run.folder / "summary.json").read_text())["constraints"]
    assert (stored["constraint"], stored["verdict"], stored["episodes"]) == (WEAR, "met", 2000)
    assert stored["ci_low"] <= stored["value"] <= stored["ci_high"] <= 0.25
    assert upswing.load_run(run.folder).constraints == run.constraints
    assert run.metrics["training_constraint/mean(wear)"][0] > 0.2 > 0.05 > run.metrics["constraint/mean(wear)"][0]
    assert "Loosening mean(wear) &lt;= 0.25 a little would raise" in (run.folder / "report.html").read_text()
    with pytest.raises(upswing.UpswingError, match="less its constraints"):
        run.value([0.0])


def test_a_cost_in_other_units_gives_the_same_policy(run):
    """The factor is a power of 2, so not even the rounding differs."""
    assert same_arrays(train(JaxValve, ["mean(milliwear) <= 256"]).policy, run.policy)


def test_a_resumed_run_is_the_unbroken_one_and_can_change_only_a_bound(run, tmp_path):
    train(JaxValve, [WEAR], out=tmp_path, callback=lambda update: update.step == 8192 and update.stop())
    with pytest.raises(upswing.UpswingError, match="only the bounds"):
        upswing.resume(tmp_path, constraints=["sum(wear) <= 2"])
    assert same_arrays(upswing.resume(tmp_path, progress=False).policy, run.policy)
    tighter = upswing.resume(tmp_path, progress=False, steps=40_000, constraints=["mean(wear) <= 0.04"])
    assert tighter.constraints[0].verdict == "met" and 1.3 < tighter.score <= 1.6


def test_a_slack_bound_costs_nothing_and_an_impossible_one_exits_with_3(tmp_path, capsys):
    slack = train(JaxValve, ["mean(wear) <= 2"])
    assert slack.score > 0.97 * LENGTH and slack.constraints[0].price == 0
    flags = [f"--{name}={value}" for name, value in (SETTINGS | {"hidden_sizes": 8}).items() if name != "progress"]
    impossible = "mean(wear) <= -0.25"
    assert cli.run(["train", f"{__file__}:JaxValve", "--constraint", impossible, f"--out={tmp_path}", *flags]) == 3
    printed = capsys.readouterr()
    assert f"{impossible} is broken" in printed.out and "(<= −0.25, multiplier " in printed.err
    # Any policy within 2% of the least excess counts as nearest, which allows an opening of about 0.07.
    assert abs(upswing.load_policy(tmp_path).act([0.5])[0]) < 0.1


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "trpo"},
        {"algo": "ppo", "memory": "gru", "memory_span": 8},
        {"algo": "penalty-ppo-replay", "epochs": 1, "update_ratio": 8, "critic_sizes": (16, 16)},
    ],
    ids=lambda settings: settings["algo"],
)
def test_other_algorithms_keep_it_too(settings):
    assert_near_the_best(train(JaxValve, [WEAR], **settings))


@pytest.mark.parametrize(
    ("checks", "multipliers", "is_late", "price"),
    [
        ([9, 4, 1], [50, 20, 3], True, 8 * 3),
        ([9, 4, 1], [50, 20, 3], False, np.nan),
        ([9, 0, 0], [50, 20, 3], True, np.nan),
        ([0, 0, 0], [50, 20, 3], True, np.nan),
        ([0, 0, 0], [0, 0, 0], False, 0),
    ],
)
def test_a_bound_has_a_price_only_if_it_still_presses_or_never_did(checks, multipliers, is_late, price):
    table = MetricsTable()
    for step, (check, multiplier) in enumerate(zip(checks, multipliers, strict=True)):
        table.append({"step": step, "constraint/mean(wear)": check, "multiplier/mean(wear)": multiplier})
    (limit,) = parse_constraints(["mean(wear) <= 1"])
    assert _price(limit, table, 1, LENGTH, is_late) == pytest.approx(price, nan_ok=True)


def test_a_constant_cost_is_met_by_ending_episodes_sooner():
    """Staying earns 1 a step for up to 8 steps, and an opening over 0 quits."""

    class Quitting(JaxValve):
        def step(self, key, time, action):
            return time + 1, jnp.ones(1) * (time + 1) / LENGTH, 1.0, action[0] > 0, time + 1 == LENGTH, {"time": 1.0}

    run = train(Quitting, ["sum(time) <= 4.5"])
    assert run.constraints[0].verdict == "met" and run.score <= 4
    # At a multiplier of 1 a step is worth nothing. Lengths are whole numbers, so it circles that value for ever.
    late = np.array_split(run.metrics["multiplier/sum(time)"], 2)[1]
    assert 0.5 < np.exp(np.log(late).mean()) < 2


@pytest.mark.parametrize("limit", ["mean(heat) <= 0.1", "mean(heat) >= 3"])
def test_ending_episodes_sooner_is_no_way_to_meet_a_mean(limit):
    """As above, but the heat is 1 or 2 by chance, so quitting only loses reward."""

    class Quitting(JaxValve):
        def step(self, key, time, action):
            info = {"heat": 1.0 + jax.random.bernoulli(key)}
            return time + 1, jnp.ones(1) * (time + 1) / LENGTH, 1.0, action[0] > 0, time + 1 == LENGTH, info

    run = train(Quitting, [limit], deliver="last")
    assert run.constraints[0].verdict == "broken" and run.score == LENGTH


def test_a_correction_replaces_a_controller_that_earns_more_but_breaks_the_bound():
    run = train(Valve, ["sum(wear) <= 2"], improve=lambda observation: [0.7], score_episodes=4, workers=0)
    assert_near_the_best(run)
    assert "breaks sum(wear) <= 2, at 3.92" in run.evaluation.verdict


def test_action_change_is_the_same_in_training_and_on_the_host():
    """A policy with no noise to speak of explores as it acts."""
    limits = ["sum(action_change) <= 9", "share(wear > 0.1) <= 50%"]
    run = train(JaxValve, limits, steps=256, learning_rate=0, weight_init="uniform", initial_std=1e-6, focus=False,
                normalise_observations=False)  # fmt: skip
    actor, seen = run.policy.stateful(), np.maximum(np.arange(-1, LENGTH - 1), 0) / LENGTH
    travel = np.abs(np.diff([actor.act([x])[0] for x in seen])).sum()
    on_host = upswing.evaluate(run.policy, Valve, 2, constraints=limits).constraints[0].value
    found = run.constraints[0].value, run.metrics["training_constraint/sum(action_change)"][0], on_host
    assert travel > 0.01 and found == pytest.approx([travel] * 3, rel=2e-3)


def test_the_comparison_page_gives_each_players_verdicts(tmp_path):
    upswing.evaluate(
        Alternating, Valve, 4, against="random", constraints=["sum(time) <= 1"], report=tmp_path / "a.html"
    )
    assert (tmp_path / "a.html").read_text().count("sum(time) &lt;= 1 is broken: 36") == 2


def test_evaluate_judges_a_controller_by_each_kind_of_signal():
    limits = ["mean(action_change) <= 0.5", "share(time > 6) <= 30%", "sum(terminated) <= 5%", "sum(wear) >= 2"]
    results = upswing.evaluate(Alternating, Valve, constraints=limits).constraints
    assert [one.value for one in results] == [7 / 8, 0.25, 0, 4 * 0.75**2 + 4 * 0.25**2]
    assert [(one.verdict, one.episodes) for one in results] == [("broken", 2000), *[("met", 2000)] * 3]


def test_action_change_adds_the_boxes_travel_to_the_choices_that_changed():
    class Mixed(Valve):
        action_space = spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.Box(0, 9, (2,), np.uint8))

        def step(self, action):
            return super().step([0])

    class Switching(Alternating):
        def act(self, observation):
            self.sign *= -1
            return {"a": [0, 1 + self.sign], "b": [4 + 3 * self.sign, 2 - self.sign]}

    played = upswing.evaluate(Switching, Mixed, 1, constraints=["sum(action_change) <= 1"])
    assert played.constraints[0].value == (LENGTH - 1) * (1 + 6 + 2)


def test_a_step_of_six_values_gives_the_cost(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Six-v0", gymnasium.envs.registration.EnvSpec("Six-v0", SixValues))
    for env in (SixValues, "Six-v0"):
        played = upswing.evaluate(Alternating, env, 2, max_episode_steps=2, constraints=["sum(cost) <= 1"])
        assert played.constraints[0].value == 0.75**2 + 0.25**2


@pytest.mark.parametrize(
    ("env", "constraint", "settings", "message"),
    [
        (Valve, "mean(waer) <= 1", {}, "step 1 of a check.*no 'waer'.*Did you mean 'wear'"),
        (JaxValve, "mean(waer) <= 1", {}, "being traced.*no 'waer'.*Did you mean 'wear'"),
        (Valve, WEAR, {"env_kwargs": {"flaw": "missing"}}, "no 'wear'.*Give it at every step"),
        (Valve, WEAR, {"env_kwargs": {"flaw": "nan"}}, r"info\['wear'\] is nan"),
        (JaxValve, "share(broken > 0) <= 1%", {}, r"step 13 .*info\['broken'\] is -inf"),
        (Valve(), WEAR, {"num_envs": 1}, "already made.*eval_env"),
        (LightCycles, WEAR, {}, "constraints need an env with one agent"),
    ],
)
def test_a_mistake_gets_one_clear_message(env, constraint, settings, message):
    with pytest.raises(upswing.UpswingError, match=message):
        train(env, [constraint], workers=0, **settings)


def test_a_vector_env_gives_its_signals():
    env = gymnasium.vector.SyncVectorEnv([Valve] * 2)
    assert upswing.evaluate(Alternating, env, 4, constraints=["sum(time) <= 1"]).constraints[0].value == 36
