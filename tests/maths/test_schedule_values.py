import pickle

import pytest

from upswing.settings.schedule import Schedule


@pytest.mark.parametrize(
    ("text", "quarter", "half"),
    [("linear:16:1", 12.25, 8.5), ("cosine:16:1", 8.5 + 7.5 / 2**0.5, 8.5), ("exponential:16:1", 8, 4)],
)
def test_schedules_by_hand_and_clamped_past_either_end(text, quarter, half):
    schedule = Schedule(text)
    found = [schedule.at(progress) for progress in (-1, 0, 0.25, 0.5, 1, 2**31)]
    assert found == pytest.approx([16, 16, quarter, half, 1, 1])


@pytest.mark.parametrize("shape", ["linear", "cosine"])
def test_a_schedule_to_zero_ends_at_exactly_zero(shape):
    assert Schedule(f"{shape}:3e-4:0").at(1.01) == 0


def test_a_schedule_survives_text_and_pickling():
    schedule = Schedule("cosine:0.1:0.3")
    assert schedule == 0.1
    assert Schedule(str(schedule)).at(0.3) == pickle.loads(pickle.dumps(schedule)).at(0.3) == schedule.at(0.3)


@pytest.mark.parametrize(
    ("text", "message"),
    [("linear:1", "shape:start:end"), ("linar:1:0", "linear"), ("exponential:1:0", "zero")],
)
def test_a_malformed_schedule_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        Schedule(text)
