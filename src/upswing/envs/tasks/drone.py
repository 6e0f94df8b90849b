"""A planar drone with two rotors, which flies to a goal among random obstacles that it senses by range alone."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from upswing.core.stored import stored

# Metres, seconds and radians. The room is a square around the origin.
HALF_ROOM, BODY, GOAL, SENSOR_RANGE = 5.0, 0.15, 0.4, 3.0
GRAVITY, DRAG, TORQUE, SPIN_DRAG, STEP, MOST_STEPS = 9.81, 0.5, 30.0, 4.0, 0.05, 300
_RAYS = np.stack([f(np.linspace(0, 2 * np.pi, 16, endpoint=False)) for f in (np.cos, np.sin)], 1).astype(np.float32)
_PIXELS = 320


@stored("position", "velocity", "tilt", "spin", "goal", "centres", "radii", "time")
class Flight(NamedTuple):
    position: Float[Array, " 2"]
    velocity: Float[Array, " 2"]
    tilt: Array
    spin: Array
    goal: Float[Array, " 2"]
    centres: Float[Array, "obstacles 2"]
    radii: Float[Array, " obstacles"]
    time: Array


class Drone:
    """Each rotor's action runs from no thrust to the drone's whole weight, so (0, 0) hovers.

    The reward is the distance gained on the goal, with 10 for reaching it and −10 for a collision. Both end the flight.
    """

    action_space = spaces.Box(-1, 1, (2,))
    observation_space = spaces.Dict(
        goal=spaces.Box(-np.inf, np.inf, (2,)),
        motion=spaces.Box(-np.inf, np.inf, (5,)),
        ranges=spaces.Box(0, SENSOR_RANGE, (len(_RAYS),)),
    )
    metadata: ClassVar = {"render_fps": round(1 / STEP)}

    def __init__(self, obstacles: int = 6) -> None:
        self.obstacles = obstacles

    def reset(self, key: PRNGKeyArray) -> tuple[Flight, dict[str, Array]]:
        side_key, centre_key, radius_key = jax.random.split(key, 3)
        bearing, skew = jax.random.uniform(side_key, (2,))
        angles = 2 * jnp.pi * bearing + jnp.array([0, jnp.pi + skew - 0.5])
        ends = 3.8 * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
        centres = jax.random.uniform(centre_key, (self.obstacles, 2), minval=-3, maxval=3)
        radii = jax.random.uniform(radius_key, (self.obstacles,), minval=0.4, maxval=0.8)
        # An obstacle too near the start or the goal is moved out of the room, since shapes cannot change.
        gaps = jnp.linalg.norm(centres[:, None] - ends, axis=2).min(axis=1) - radii
        centres = jnp.where(gaps[:, None] > 0.8, centres, 10 * HALF_ROOM)
        state = Flight(ends[0], jnp.zeros(2), jnp.zeros(()), jnp.zeros(()), ends[1], centres, radii, jnp.int32(0))
        return state, _observe(state)

    def step(self, key: PRNGKeyArray, state: Flight, action: Float[Array, " 2"]) -> tuple[PyTree, ...]:
        spin = state.spin + STEP * (TORQUE * (action[1] - action[0]) / 2 - SPIN_DRAG * state.spin)
        tilt = state.tilt + STEP * spin
        thrust = GRAVITY * (1 + action.mean()) * jnp.array([-jnp.sin(tilt), jnp.cos(tilt)])
        velocity = state.velocity + STEP * (thrust - jnp.array([0, GRAVITY]) - DRAG * state.velocity)
        position = state.position + STEP * velocity
        moved = state._replace(position=position, velocity=velocity, tilt=tilt, spin=spin, time=state.time + 1)

        before, after = (jnp.linalg.norm(state.goal - point) for point in (state.position, position))
        crashed = jnp.any(jnp.linalg.norm(state.centres - position, axis=1) < state.radii + BODY)
        crashed |= jnp.any(jnp.abs(position) > HALF_ROOM - BODY)
        arrived = (after < GOAL) & ~crashed
        reward = before - after + 10.0 * arrived - 10.0 * crashed
        return moved, _observe(moved), reward, arrived | crashed, moved.time >= MOST_STEPS, {"is_success": arrived}

    def render(self, state: Flight) -> np.ndarray:
        from PIL import Image, ImageDraw

        image = Image.new("RGB", (_PIXELS, _PIXELS), "white")
        draw, scale = ImageDraw.Draw(image), _PIXELS / (2 * HALF_ROOM)

        def pixel(point: Array) -> tuple[float, float]:
            return float(point[0] + HALF_ROOM) * scale, float(HALF_ROOM - point[1]) * scale

        for ray, reach in zip(_RAYS, np.asarray(_ranges(state)), strict=True):
            draw.line([pixel(state.position), pixel(state.position + reach * ray)], "#dbe7f5")
        for centre, radius in zip(state.centres, state.radii, strict=True):
            draw.circle(pixel(centre), float(radius) * scale, "#5b6470")
        draw.circle(pixel(state.goal), GOAL * scale, "#3fae6a")
        arm = 1.5 * BODY * np.array([np.cos(state.tilt), np.sin(state.tilt)])
        draw.line([pixel(state.position - arm), pixel(state.position + arm)], "#d1432f", 5)
        draw.rectangle([0, 0, _PIXELS - 1, _PIXELS - 1], outline="#5b6470", width=2)
        return np.asarray(image)


def _observe(state: Flight) -> dict[str, Array]:
    motion = jnp.array([*state.velocity, jnp.sin(state.tilt), jnp.cos(state.tilt), state.spin])
    return {"goal": state.goal - state.position, "motion": motion, "ranges": _ranges(state)}


def _ranges(state: Flight) -> Float[Array, " rays"]:
    """The distance along each ray to an obstacle or a wall. The rays keep their directions as the drone tilts."""
    offsets = state.centres - state.position
    along = _RAYS[:, :1] * offsets[:, 0] + _RAYS[:, 1:] * offsets[:, 1]
    half_chord_squared = state.radii**2 - jnp.sum(offsets**2, axis=1) + along**2
    hit = (half_chord_squared > 0) & (along > 0)
    to_obstacle = jnp.where(hit, along - jnp.sqrt(jnp.abs(half_chord_squared)), jnp.inf)
    to_wall = (HALF_ROOM - np.sign(_RAYS) * state.position) / np.maximum(np.abs(_RAYS), 1e-6)
    return jnp.clip(jnp.concatenate([to_obstacle, to_wall], axis=1).min(axis=1), 0, SENSOR_RANGE)
