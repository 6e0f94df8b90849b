import json
import shutil
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from probes import flatten
from small_runs import ROOT, python, train_small

import upswing
from upswing.algorithms.replay.algorithm import PenaltyPPOReplay
from upswing.storage.policy_file import FORMAT_VERSION
from upswing.storage.tensors import read_tensors, write_tensors

FIXTURE = ROOT / "tests" / "fixtures" / "v1"


class Offset(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal(size=3)
        return (1000 + self.x).astype("f"), {}

    def step(self, action):
        reward = -((action[0] - self.x[0]) ** 2)
        return self.reset()[0], reward, True, False, {}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_small(Offset, rollouts=12, out=tmp_path_factory.mktemp("offset"), workers=0)


def rewrite(source, target, change):
    header, tensors = read_tensors(source, "policy", FORMAT_VERSION)
    change(header, tensors)
    write_tensors(target, "policy", FORMAT_VERSION, header, tensors)
    return target


def learned(policy):
    """The arrays that version 1 had."""
    each = policy.policies.values() if isinstance(policy, upswing.Team) else [policy]
    return flatten([(one.encoder.moments, one.encoder.ranges, one.actor) for one in each])


def test_a_new_process_gives_the_same_actions_with_frozen_statistics(run):
    observations = [[999, 1000, 1000], [1001, 1000, 1000]]
    code = f"""
import json, sys, upswing
policy = upswing.load_policy(sys.argv[1])
for _ in range(5):
    policy.act([[0, 0, 0]] * 2)
print(json.dumps(policy.act({observations}).tolist()))
"""
    actions = json.loads(python(code, run.folder / "policy.safetensors", check=True).stdout)
    assert actions == run.policy.act(observations).tolist()
    assert actions[0][0] < -0.2 and actions[1][0] > 0.2


def test_a_policy_that_misses_its_sample_is_refused(run, tmp_path):
    def swap_activation(header, tensors):
        header["architecture"]["activation"] = "relu"

    def forget_rescaling(header, tensors):
        header["architecture"]["rescale_actions"] = False

    for change in (swap_activation, forget_rescaling):
        with pytest.raises(upswing.UpswingError, match="sample output"):
            upswing.load_policy(rewrite(run.folder / "policy.safetensors", tmp_path / "changed", change))


def test_code_that_a_file_names_runs_only_when_allowed(run, tmp_path):
    marker, code = tmp_path / "ran", tmp_path / "network.py"
    code.write_text(f"open({str(marker)!r}, 'w').close()")
    path = rewrite(
        run.folder / "policy.safetensors",
        tmp_path / "named",
        lambda header, _: header["architecture"].update(network=f"{code}:Net"),
    )
    with pytest.raises(upswing.UpswingError, match="allow_code"):
        upswing.load_policy(path)
    with pytest.raises(upswing.UpswingError, match="another network"):
        train_small(Offset, warm_start=path)
    assert not marker.exists()
    with pytest.raises(upswing.UpswingError, match="has no 'Net'"):
        upswing.load_policy(path, allow_code=True)
    assert marker.exists()


def test_missing_and_truncated_policies_are_named(run, tmp_path):
    with pytest.raises(upswing.UpswingError, match="no run folder or policy file"):
        upswing.load_policy(tmp_path / "nothing")
    with pytest.raises(upswing.UpswingError, match="upswing resume"):
        upswing.load_policy(tmp_path)
    upswing.save_policy(run.policy, tmp_path / "cut")
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:9000])
    with pytest.raises(upswing.UpswingError, match="truncated"):
        upswing.load_policy(tmp_path / "cut")


def test_a_version_1_policy_opens_and_acts_as_its_arrays_say():
    _, stored = read_tensors(FIXTURE / "policy.safetensors", "policy", 1)
    observation = np.array([0.6, 0.8, -1.0])
    x = (observation - stored["policy.encoder.moments.mean"]) / np.sqrt(stored["policy.encoder.moments.variance"])
    x = np.tanh(x @ stored["policy.actor.body.layers.0.weight"] + stored["policy.actor.body.layers.0.bias"])
    expected = 2 * (x @ stored["policy.actor.output.weight"] + stored["policy.actor.output.bias"])
    assert upswing.load_policy(FIXTURE).act(observation) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("fixture", [FIXTURE, FIXTURE.with_name("v2")], ids=lambda fixture: fixture.name)
def test_a_run_of_each_version_resumes_as_it_did_when_written(fixture, tmp_path):
    run = upswing.resume(shutil.copytree(fixture, tmp_path / "run"), progress=False)
    assert run.metrics["step"].tolist() == [256, 512, 768]
    # The policy that the release which wrote the fixture went on to.
    observations = np.random.default_rng(0).normal(size=(16, 3))
    expected = upswing.load_policy(fixture / "resumed.safetensors").act(observations)
    np.testing.assert_allclose(run.policy.act(observations), expected, atol=1e-3)
    assert np.abs(upswing.load_policy(fixture).act(observations) - expected).max() > 1e-2


@pytest.mark.parametrize("name", ["v1-replay", "v1-team", "v1-self-play", "v1-vpg", "v1-critic-epochs"])
def test_a_version_1_run_with_extras_resumes_as_it_did_when_written(name, tmp_path, monkeypatch):
    """Between them: replay, memory, stacked frames, a novelty bonus, masks, snapshots, and each kind of phase."""
    fixture = FIXTURE.with_name(name)
    # In version 1, replay's critic was left to grow, and the actor asked it as it learned.
    monkeypatch.setattr("upswing.algorithms.replay.algorithm.keep_critic_small", lambda agent: agent)
    term = PenaltyPPOReplay.actor_term
    monkeypatch.setattr(PenaltyPPOReplay, "actor_term", lambda x, y, z: term(x, replace(y, average_critic=None), z))
    # Nothing limited the KL or centred the actions, and VPG had Adam's usual momentum.
    as_then = {"kl_limit": None} | ({"policy_momentum": 0.9} if name == "v1-vpg" else {})
    as_then |= {"centring_weight": 0} if name in ("v1-replay", "v1-team") else {}
    run = upswing.resume(shutil.copytree(fixture, tmp_path / "run"), progress=False, **as_then)
    found, expected = learned(run.policy), learned(upswing.load_policy(fixture / "resumed.safetensors"))
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert np.abs(learned(upswing.load_policy(fixture)) - expected).max() > 1e-2


def test_a_version_1_policy_on_images_still_finds_the_spot():
    camera = np.zeros((6, 2, 6, 6), np.uint8)
    camera[:, 1, 2] = 7 * np.eye(6)
    policy = upswing.load_policy(FIXTURE.with_name("v1-image.safetensors"))
    assert policy.act({"camera": camera, "count": np.ones((6, 1))}).tolist() == [0, 0, 0, 1, 1, 1]
