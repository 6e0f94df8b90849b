import contextlib

import jax
import numpy as np
import pytest
from fake_envs import TINY, Counter, collector_for, policy_for, source_of
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import signal

import upswing
from upswing.core.seeding import Stream, stream_key
from upswing.core.spaces import Layout
from upswing.networks.vision import ImageLeaf


def picture_of(shape, frames=1):
    return ImageLeaf.of(Layout.of(Box(0, 255, shape, np.uint8), "observation").leaves[0], frames)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((84, 84), (84, 84, 1)),
        ((96, 64, 3), (96, 64, 3)),
        ((3, 96, 64), (96, 64, 3)),
        ((10, 10, 12), (10, 10, 12)),
        ((12, 10, 10), (10, 10, 12)),
        ((4, 84, 84, 3), (84, 84, 12)),
        ((128,), None),
        ((5, 5), None),
        ((2, 2, 1), None),
    ],
)
def test_an_image_and_its_axes_are_found_from_the_space(shape, expected):
    image = picture_of(shape)
    assert (image and (image.height, image.width, image.channels)) == expected


def test_channels_first_and_last_stack_into_the_same_image():
    frames = np.random.default_rng(0).integers(256, size=(3, 2, 7, 6, 3), dtype=np.uint8)
    expected = np.concatenate([frames[:, 0], frames[:, 1]], axis=3)
    assert_array_equal(picture_of((7, 6, 3), 2).arrange(frames), expected)
    assert_array_equal(picture_of((3, 7, 6), 2).arrange(np.moveaxis(frames, 4, 2)), expected)


def test_a_grid_is_read_by_a_convolution_and_a_normalised_layer():
    (eye,) = policy_for(Box(0, 1, (6, 7, 2)), Discrete(2), conv_width=2).actor.conv_encoders
    image, (layer,) = np.random.default_rng(0).random((6, 7, 2), np.float32), eye.convolutions
    kernels = np.moveaxis(layer.weight.reshape(3, 3, 2, 2), 3, 0)
    maps = np.concatenate([signal.correlate(image, kernel, "valid") for kernel in kernels], axis=2)
    hidden = np.maximum(maps + layer.bias, 0).ravel() @ eye.projection.weight + eye.projection.bias
    expected = np.maximum(hidden, 0) / np.sqrt(np.mean(hidden**2))
    assert_allclose(jax.jit(type(eye).__call__)(eye, image[None])[0], expected, atol=1e-3)


class Spot(Counter):
    """A spot is on the left or on the right of a image with its channels first, and the agent must say which."""

    observation_space = Dict(camera=Box(0, 255, (2, 6, 6), np.uint8), count=Counter.observation_space)
    action_space = Discrete(2)

    def observe(self):
        camera, (row, self.column) = np.zeros((2, 6, 6), np.uint8), self.np_random.integers(6, size=2)
        camera[1, row, self.column] = 7
        return {"camera": camera, "count": super().observe()}

    def step(self, action):
        right = float(action == (self.column >= 3))
        observation, _, *rest = super().step(action)
        return observation, right, *rest


def test_frames_stay_bytes_and_restart_with_each_episode():
    policy = policy_for(Spot.observation_space, Spot.action_space, frame_stack=3, conv_width=2)
    with contextlib.closing(collector_for(source_of(Spot), {"all": policy}, 1, 5)) as collector:
        state = collector.start(stream_key(0, Stream.RESET))
        rollout = collector.collect({"all": policy}, state, stream_key(0, Stream.COLLECT), 0).rollouts["all"]
    assert (rollout.observation["camera"].dtype, rollout.observation["camera"].shape) == (np.uint8, (5, 1, 3, 2, 6, 6))
    assert_array_equal(
        rollout.observation["count"][:, 0, :, 0], [[0, 0, 0], [0, 0, 1], [0, 1, 2], [0, 0, 0], [0, 0, 1]]
    )
    assert_array_equal(rollout.final_observation["count"][2, 0, :, 0], [1, 2, 3])


def test_an_image_in_a_dict_is_learned_saved_and_exported(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    settings = {"algo": "penalty-ppo", "conv_width": 4, "gamma": 0.0, "rollout_steps": 64, "epochs": 4}
    upswing.train(Spot, steps=3000, out=tmp_path, **TINY | settings | {"learning_rate": "linear:3e-3:0"})
    policy, camera = upswing.load_policy(tmp_path), np.zeros((36, 2, 6, 6), np.uint8)
    camera[:, 1] = 7 * np.eye(36).reshape(36, 6, 6)
    observation = {"camera": camera, "count": np.ones((36, 1), np.float32)}
    assert_array_equal(policy.act(observation), np.arange(36) % 6 >= 3)
    upswing.export_onnx(policy, tmp_path / "spot.onnx")
    assert_array_equal(
        runtime.InferenceSession(tmp_path / "spot.onnx").run(None, observation), [policy.act(observation)]
    )


def test_atari_takes_four_frames_a_step_and_pays_raw_rewards_for_a_whole_game():
    pytest.importorskip("ale_py")
    env, rng = source_of("ALE/SpaceInvaders-v5").instance, np.random.default_rng(0)
    ale, starts = env.unwrapped.ale, {env.reset(seed=seed)[1]["episode_frame_number"] for seed in range(3)}
    assert len(starts) > 1 and max(starts) <= 30
    rewards, over = [], False
    while not over:
        before = ale.getEpisodeFrameNumber()
        screen, reward, over, _, _ = env.step(rng.integers(6))
        assert ale.getEpisodeFrameNumber() - before == 4 or over
        rewards.append(reward)
    assert (screen.shape, screen.dtype) == ((84, 84), np.uint8)
    assert ale.game_over() and min(reward for reward in rewards if reward) >= 5


def test_pong_trains_with_the_papers_preset_and_plays(tmp_path):
    pytest.importorskip("ale_py")
    small = TINY | {"num_envs": 1, "rollout_steps": 8, "max_episode_steps": 70, "conv_width": 2}
    run = upswing.train("ALE/Pong-v5", steps=16, out=tmp_path, **small)
    assert (run.settings["frame_stack"], run.settings["clip_rewards"]) == (4, True)
    assert_allclose(run.metrics["clip_range"], [0.1, 0.05])
    assert upswing.play(tmp_path, video=tmp_path / "pong.gif").lengths == [70]
    assert Image.open(tmp_path / "pong.gif").size == (160, 210)


def test_clipped_rewards_are_learned_from_and_raw_ones_reported():
    settings = TINY | {"clip_rewards": True, "scale_rewards": False, "steps": 24}
    one, other = (upswing.train(Counter, env_kwargs={"pay": pay}, **settings).metrics for pay in (1.0, 50.0))
    assert (one["episode_return"], other["episode_return"]) == (6, 300)
    assert one["value_loss"] == other["value_loss"]
