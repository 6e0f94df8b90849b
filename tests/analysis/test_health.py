import numpy as np
import pytest

from upswing.analysis.health import findings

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
SETTINGS = {"penalty_rule": "gradients", "max_penalty_weight": 8}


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
    metrics = HEALTHY | {"kl": np.full(40, 0.3), "clip_fraction": np.full(40, 0.8)}
    advice = [finding.partition(". ")[2] for finding in findings(metrics, {"update_ratio": 96})]
    assert advice == ["Lower learning_rate or update_ratio."] * 2
    assert findings(HEALTHY | {"clip_fraction": np.full(40, 0.6)}, {"update_ratio": 96}) == []


@pytest.mark.parametrize(("warm_up", "found"), [(0, ["hardly moved"]), (40_000, []), (90_000, ["left its warm-up"])])
def test_a_policy_that_is_still_during_its_warm_up_is_no_fault(warm_up, found):
    metrics = HEALTHY | {"kl": np.where(HEALTHY["step"] < 40_000, 0, 0.01)}
    said = findings(metrics, {"update_ratio": 96, "warm_up_steps": warm_up})
    assert all(words in finding for words, finding in zip(found, said, strict=True))
