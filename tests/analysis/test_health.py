import numpy as np
import pytest

from upswing.analysis.gap import find_gap
from upswing.analysis.health import findings, score_findings

RAMP, NOISE = np.linspace(0, 1, 40), np.random.default_rng(0).normal(size=40)
HEALTHY = {
    "step": RAMP * 1e5,
    "episodes": np.full(40, 10),
    "episode_return": 100 * RAMP + NOISE,
    "kl": np.full(40, 0.01),
    "clip_fraction": np.full(40, 0.1),
    "explained_variance": RAMP,
    "penalty_weight": np.ones(40),
}
SETTINGS = {"algo": "penalty-ppo", "penalty_rule": "gradients", "max_penalty_weight": 8}


def test_a_healthy_run_has_no_finding():
    assert findings(HEALTHY, SETTINGS) == []


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("episodes", 0, "No training episode ended"),
        ("episode_return", -200, "Every episode returned −200"),
        ("episode_return", NOISE, "did not clearly improve"),
        ("episode_return", np.where(RAMP < 0.7, 100 * RAMP, 0), "fell from a peak"),
        ("kl", 0.3, "KL passed 0.1 in 100%"),
        ("kl", 1e-7, "hardly moved"),
        ("clip_fraction", 0.6, "clipped 60%"),
        ("explained_variance", 0, "critic explained under 10%"),
        ("step_rejected", RAMP > 0.5, "rejected 50%"),
        ("penalty_weight", 8, "max_penalty_weight"),
    ],
)
def test_each_fault_gives_its_finding_and_no_other(name, values, words):
    (finding,) = findings(HEALTHY | {name: np.zeros(40) + values}, SETTINGS)
    assert words in finding


def test_a_run_with_replay_is_told_of_its_own_setting():
    metrics = HEALTHY | {"kl": np.full(40, 0.4), "clip_fraction": np.full(40, 0.8)}
    advice = [
        finding.partition(". ")[2] for finding in findings(metrics, {"algo": "penalty-ppo-replay", "update_ratio": 96})
    ]
    assert advice == ["Lower learning_rate or update_ratio."] * 2
    assert (
        findings(HEALTHY | {"clip_fraction": np.full(40, 0.6)}, {"algo": "penalty-ppo-replay", "update_ratio": 96})
        == []
    )


@pytest.mark.parametrize(("warm_up", "found"), [(0, ["hardly moved"]), (40_000, []), (90_000, ["left its warm-up"])])
def test_a_policy_that_is_still_during_its_warm_up_is_no_fault(warm_up, found):
    metrics = HEALTHY | {"kl": np.where(HEALTHY["step"] < 40_000, 0, 0.01)}
    said = findings(metrics, {"algo": "penalty-ppo-replay", "update_ratio": 96, "warm_up_steps": warm_up})
    assert all(words in finding for words, finding in zip(found, said, strict=True))


@pytest.mark.parametrize("row", [0, 1, 20, 38, 39])
@pytest.mark.parametrize("size", [-1e6, 1e6])
def test_one_absurd_reward_neither_makes_nor_hides_a_finding(row, size):
    def found(returns):
        return findings(HEALTHY | {"episode_return": returns + size * (np.arange(40) == row)}, SETTINGS)

    assert found(HEALTHY["episode_return"]) == []
    # A very low first return cannot be told from a task that was learned in one update.
    if (row, size) != (0, -1e6):
        assert "fell from a peak" in found(np.where(RAMP < 0.7, 100 * RAMP, 0))[0]


LENGTHS = np.linspace(200, 20, 40)


@pytest.mark.parametrize(
    ("lengths", "returns", "more", "is_found"),
    [
        (LENGTHS, -LENGTHS * np.linspace(2, 4, 40), {}, True),
        (LENGTHS, LENGTHS * np.linspace(2, 4, 40), {}, False),
        # Acrobot pays −1 on every step but the last, and MountainCar on every step.
        (LENGTHS, 1 - LENGTHS, {}, False),
        (LENGTHS, -LENGTHS, {}, False),
        (LENGTHS, -LENGTHS * np.linspace(2, 4, 40), {"final_info/is_success": RAMP}, False),
        (np.full(40, 50), -np.linspace(400, 100, 40), {}, False),
    ],
)
def test_an_early_end_that_pays_is_a_finding_unless_it_is_the_goal(lengths, returns, more, is_found):
    summary = {"terminated": 0.75, "returns": returns[-4:], "lengths": lengths[-4:]}
    found = score_findings(HEALTHY | {"episode_return": returns, "episode_length": lengths} | more, summary)
    assert ["75% of the score's episodes terminated" in one for one in found] == [True] * is_found


def test_warnings_and_cuts_are_findings():
    first, second = score_findings(HEALTHY, {"warnings": ["An odd reading."], "capped": 3, "capped_at": 10_000})
    assert first == "An odd reading." and "3 of the score's episodes were cut at step 10,000" in second


PLATEAU = -12 - 80 * np.exp(-20 * RAMP) + NOISE / 4


@pytest.mark.parametrize(
    ("training", "score", "sampled", "words"),
    [
        (PLATEAU, -10, None, None),
        (PLATEAU + 1e6 * (RAMP == 1), -10, None, None),
        (PLATEAU - 1e6 * (RAMP == 1), -10, None, None),
        # Noise costs this much, as sampling shows.
        (PLATEAU, -1, -12, None),
        # The return doubles every four updates, so the last policy is well ahead of the last episodes.
        (1000 * 2 ** (10 * RAMP - 10), 1900, None, None),
        (-96 * RAMP + NOISE, -1.5, -2, "far above the training return"),
        (PLATEAU, -200, -12, "--sample"),
        (PLATEAU, -200, -210, "the last updates harmed the policy"),
    ],
)
def test_a_large_gap_is_explained_and_a_healthy_one_is_not_reported(training, score, sampled, words):
    """Where `sampled` is None, no episode may be spent."""
    metrics = HEALTHY | {"episode_return": training, "episode_length": np.full(40, 30)}
    gap = find_gap(metrics, score + NOISE[:20] / 4, lambda: sampled + NOISE[20:30] / 4, {"num_envs": 8})
    assert words in gap.message if words else gap is None
    assert not gap or gap.needs_sampling == (words == "--sample") == ("--sample" in gap.message)


def test_one_absurd_reward_in_the_score_is_no_gap():
    metrics = HEALTHY | {"episode_return": PLATEAU, "episode_length": np.full(40, 30)}
    assert find_gap(metrics, np.r_[-1e6, NOISE[:19] - 11], None, {"num_envs": 8}) is None


@pytest.mark.parametrize(
    ("training", "score", "sampled", "deviation", "is_gap"),
    [
        ([-1900, -3065], -70, -75, 35, True),
        ([-3000], -70, -75, 35, True),
        ([-70, -65], -3000, -3000, 35, True),
        ([22], 200, 50, 15, False),
        ([22, 30, 45], 500, 110, 40, False),
        ([0.01], 0.5, 0.2, 0.3, False),
        ([22, 24], 9, 25, 10, False),
        ([-70, -1e6], -65, -68, 35, False),
    ],
)
def test_a_short_run_has_a_gap_only_beyond_what_its_updates_explain(training, score, sampled, deviation, is_gap):
    ones = np.ones(len(training))
    metrics = {"step": 2048 * ones.cumsum(), "episodes": 60 * ones, "episode_length": 30 * ones}
    metrics["episode_return"] = np.array(training, float)
    gap = find_gap(metrics, score + NOISE[:20] / 100, lambda: sampled + deviation * NOISE[20:30], {"num_envs": 8})
    assert bool(gap) == is_gap
