import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from upswing.envs.tasks.drone import Drone, Flight

step = jax.jit(lambda state, action: Drone().step(None, state, action))


def flight(position=(0, 0), goal=(4, 4), obstacle=(-3, -3), tilt=0, time=0):
    parts = position, (0, 0), tilt, 0, goal, [obstacle], [0.5]
    return Flight(*map(np.float32, parts), np.int32(time))


def test_it_hovers_falls_and_slides_as_newton_says():
    assert_allclose(step(flight(), np.zeros(2))[0].position, 0, atol=1e-7)
    assert_allclose(step(flight(), -np.ones(2))[0].velocity, [0, -9.81 * 0.05], atol=1e-6)
    assert_allclose(step(flight(tilt=np.pi / 2), np.zeros(2))[0].velocity, [-9.81 * 0.05] * 2, atol=1e-6)


def test_the_sensors_measure_obstacles_and_walls_up_to_their_range():
    ranges = step(flight(position=(3, 0), obstacle=(3, 2)), np.zeros(2))[1]["ranges"]
    # East, north-east, north and west.
    assert_allclose(np.asarray(ranges)[[0, 2, 4, 8]], [2, 2 * np.sqrt(2), 1.5, 3], atol=1e-4)


@pytest.mark.parametrize(
    ("start", "outcome"),
    [
        (flight(goal=(0.3, 0)), (10, True, False, True)),
        (flight(goal=(0.3, 0), obstacle=(0, 0.6)), (-10, True, False, False)),
        (flight(position=(-4.9, 0)), (-10, True, False, False)),
        (flight(obstacle=(0, 0.7), time=299), (0, False, True, False)),
    ],
    ids=["goal", "obstacle", "wall", "time"],
)
def test_how_a_flight_ends(start, outcome):
    _, _, reward, terminated, truncated, info = step(start, np.zeros(2))
    assert (reward, terminated, truncated, info["is_success"]) == outcome


def test_the_start_and_the_goal_are_clear_of_obstacles():
    state, _ = jax.jit(jax.vmap(Drone().reset))(jax.random.split(jax.random.key(0), 500))
    for point in map(np.asarray, (state.position, state.goal)):
        assert (np.linalg.norm(state.centres - point[:, None], axis=2) - state.radii).min() > 0.8
