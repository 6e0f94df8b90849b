"""Logs of steps: every format and spelling gives the same rows, and what is left out is counted."""

import csv
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import upswing
from upswing.core.errors import StorageError
from upswing.core.spaces import MASK, Layout
from upswing.storage.step_log import is_log, locate_log, read_log

SPACE = spaces.Dict(level=spaces.Box(0, 10), flow=spaces.Box(-np.inf, np.inf))
SEEN, DONE = Layout.of(SPACE, "observation"), Layout.of(spaces.Box(-1, 1), "action")
HEADER = "episode,step,observation.flow,observation.level,action,reward,terminated"
ROWS = ["0,0,1200.5,1.5,0.25,-1,False", "0,1,1300,2.5,-0.5,-2,False", "0,2,900,3.5,1,-3,True"]
ROWS += ["1,0,800,4.5,0,-4,False", "1,1,700,5.5,0.75,-5,False"]
CLEAN = "\n".join([HEADER, *ROWS, ""])


@pytest.fixture
def read(tmp_path):
    def read(text, seen=SEEN, done=DONE, masked=False, space=SPACE):
        (tmp_path / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_log(tmp_path / "log.csv", seen, done, masked, space)

    return read


def table(*rows, header=HEADER):
    return "\n".join([header, *rows, ""])


SAME = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "german": "sep=;\n" + table(*(x.replace(",", ";").replace(".", ",") for x in ROWS), header=HEADER.replace(",", ";"))
    .replace("1200,5", "1.200,5").replace("1300", "1.300").replace("False", "FALSCH").replace("True", "WAHR"),
    "tabs": CLEAN.replace(",", "\t"),
    "savetxt": "# " + CLEAN.replace(",", " "),
    "quoted": "\n".join(",".join(f'"{x}"' for x in row.split(",")) for row in CLEAN.split()),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"').replace("1300", "1\xa0300"),
    "spaces": CLEAN.replace(",", " , ").upper(),
    "bare names": table(*ROWS, header="Episode,Step,Flow (m3/h),Level [m],Action,Reward,Terminated"),
    "title and units": 'Tank 3, "night shift\n\n' + table(",,m3/h,m,%,,", *ROWS),
    "blank rows": table(*ROWS[:2], "", ",,,,,,", *ROWS[2:], "", ",,,,,,"),
    "trailing delimiters": table(*(row + ",," for row in ROWS)),
    "newest first": table(*reversed(ROWS)),
    "interleaved": table(*(ROWS[i] for i in (0, 3, 1, 4, 2))),
    "repeated row": table(*ROWS[:2], *ROWS[1:]),
    "total": table(*ROWS, "Total,,4900.5,17.5,1.5,-15,"),
}  # fmt: skip


@pytest.mark.parametrize("name", SAME)
def test_every_spelling_gives_the_same_rows(read, name):
    log = read(SAME[name])
    assert log.observation["flow"].tolist() == [[1200.5], [1300], [900], [800], [700]]
    assert log.observation["level"][:, 0].tolist() == [1.5, 2.5, 3.5, 4.5, 5.5]
    assert log.action["action"][:, 0].tolist() == [0.25, -0.5, 1, 0, 0.75]
    assert log.reward.tolist() == [-1, -2, -3, -4, -5]
    assert log.starts.tolist() == [1, 0, 0, 1, 0] and log.terminated.tolist() == [0, 0, 1, 0, 0]
    assert sum(log.left_out.values()) == (name in ("repeated row", "total"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        *(("1300", word, "a missing value") for word in ("", "Bad", "I/O Timeout", "#N/A", "inf", "-1.#IND")),
        ("1300", "-9999", "a placeholder for no reading"),
        ("1300", "3.4e38", "a placeholder for no reading"),
        ("2.5", "10.5", "an observation outside its space"),
        ("-0.5", "-1.1", "an action outside its space"),
    ],
)
def test_a_bad_row_is_counted_and_breaks_its_episode(read, old, new, cause):
    log = read(CLEAN.replace(old, new))
    assert log.left_out == {cause: 1} and "line 3" in log.notes[0]
    assert log.reward.tolist() == [-1, -3, -4, -5] and log.starts.tolist() == [1, 1, 1, 0]
    assert log.digest != read(CLEAN).digest


@pytest.mark.parametrize(
    ("column", "times"),
    [
        ("step", ["7", "8", "10", "11"]),
        ("Time (s)", ["0.1", "0.2", "0.4", "0.5"]),
        ("Timestamp", ["2024-02-01T23:58:00Z", "2024-02-01T23:59:00Z", "2024-02-02T00:01:00Z", "2024-02-02T00:02:00Z"]),
        ("Timestamp", ["01/02/2024 23:57", "01/02/2024 23:58", "02/02/2024 00:00", "02/02/2024 00:01"]),
        ("Date", ["2/1/24 11:57 PM", "2/1/24 11:58 PM", "2/2/24 12:00 AM", "2/2/24 12:01 AM"]),
        ("time", ["10:00:00", "10:00:05", "10:00:15", "10:00:20"]),
    ],
)
@pytest.mark.parametrize("direction", [1, -1])
def test_a_skip_in_the_clock_is_a_gap(read, column, times, direction):
    rows = [f"{time},{level},1,0,Ann" for level, time in enumerate(times)]
    log = read(table(*rows[::direction], header=f"{column},level,flow,action,operator"))
    assert log.observation["level"][:, 0].tolist() == [0, 1, 2, 3] and log.starts.tolist() == [1, 0, 1, 0]
    assert log.reward is None and "skip ahead once" in log.notes[-1] and "'operator'" in log.notes[0]


@pytest.mark.parametrize(("last_step", "mean_return"), [(1, -3), (2, None)])
def test_only_whole_episodes_have_a_return(read, last_step, mean_return):
    rows = [f"{episode},{step},1,1,0,{reward}" for episode, step, reward in [(0, 0, -1), (0, 1, -1), (1, 0, -2)]]
    log = read(table(*rows, f"1,{last_step},1,1,0,-2", header="episode,step,level,flow,action,reward"))
    assert log.mean_return == mean_return


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no table"),
        (table(), "no rows"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (("°C\n" + CLEAN).encode("cp1252"), "not UTF-8"),
        (CLEAN.replace("observation.flow", "FT101"), "no column for 'observation.flow'.*'FT101'"),
        (CLEAN.replace("reward", "action"), "two columns for action"),
        (CLEAN.replace("action,reward", "action[0],action[1]"), "no such element"),
        (CLEAN.replace("1300", "1,300"), "Line 3 .* more cells"),
        (CLEAN.replace("-0.5", "50%"), "Line 3 .* '50%' for action"),
        (CLEAN.replace("2.5", '"2,5"'), "Line 3 .* '2,5'"),
        ("level;flow;action\n1;1,200;0\n", "Line 2 .* decimals or for thousands"),
        ("player,level,flow,action\npolicy,1,1,0\nPid,1,1,0\n", "'Pid', 'policy'"),
        ("level,flow,action\n1,1,0\n1,1,40\n1,1,60\n", "Only 1 of the 3 rows.*action is 40"),
    ],
)
def test_a_refusal_names_its_cause(read, text, message):
    with pytest.raises(StorageError, match=message):
        read(text)


def test_a_clock_that_starts_again_is_a_new_episode(read):
    log = read("t,level,flow,action,T\n0,0,1,0,9\n1,1,1,0,3\n2,2,1,0,5\n0.1,3,1,0,4\n1.1,4,1,0,1\n")
    assert log.observation["level"][:, 0].tolist() == [0, 1, 2, 3, 4] and log.starts.tolist() == [1, 0, 0, 1, 0]


def test_the_example_of_the_docs(read):
    text = (Path(__file__).parents[2] / "docs" / "logs.md").read_text(encoding="utf-8").split("```")[1]
    seen, done = Layout.of(spaces.Box(-8, 8, (3,)), "observation"), Layout.of(spaces.Box(-2, 2), "action")
    log = read(text.removeprefix("text\n"), seen, done, space=None)
    assert log.action["action"][:, 0] == pytest.approx([-0.1, -0.4, -1, -1.8]) and log.starts.tolist() == [1, 0, 1, 1]
    assert all(words in " ".join(log.notes) for words in ("line 4", "once, at line 6", "'Operator'"))


def test_a_record_is_a_log(tmp_path):
    scored = upswing.evaluate("random", "Taxi-v4", 3, max_episode_steps=4, record=tmp_path / "log.csv")
    seen, done = Layout.of(spaces.Discrete(500), "observation"), Layout.of(spaces.Discrete(6), "action")
    log = read_log(tmp_path / "log.csv", seen, done, True)
    assert log.reward.reshape(3, 4).sum(axis=1).tolist() == scored.returns and log.starts.tolist() == [1, 0, 0, 0] * 3
    assert log.observation[MASK].shape == (12, 6) and not log.notes


def test_a_masked_action_is_left_out(read):
    seen, done = Layout.of(spaces.Discrete(3), "observation"), Layout.of(spaces.Discrete(2, start=5), "action")
    text = "observation,action,action_mask[0],action_mask[1]\n0,5,1,0\n1,6,1,0\n2,6,0,1\n2,5.5,1,1\n"
    log = read(text, seen, done, masked=True, space=None)
    assert log.observation[MASK].tolist() == [[True, False], [False, True]] and log.action["action"].tolist() == [5, 6]
    assert log.left_out == {"an action outside its space": 1, "an action that its mask forbids": 1}


NESTED = spaces.Dict(
    T=spaces.Box(-5, 5, (2, 2), np.float64),
    t=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
    gears=spaces.MultiDiscrete([2, 4]),
)


@pytest.mark.parametrize("space", [NESTED, spaces.Box(-1, 1, (3,)), spaces.Discrete(4)])
def test_random_rows_come_back_from_every_format(tmp_path, space):
    space.seed(0)
    layouts, whole, columns = {role: Layout.of(space, role) for role in ("observation", "action")}, {}, {}
    for role, layout in layouts.items():
        samples = [space.sample() for _ in range(8)]
        arrays = {leaf: np.array([leaf.find(sample) for sample in samples]) for leaf in layout.leaves}
        whole |= {f"{role}.{leaf.name}" if leaf.path else f"{role}s": array for leaf, array in arrays.items()}
        elements = [column for array in arrays.values() for column in array.reshape(8, -1).T]
        columns |= dict(zip(layout.columns(role), elements, strict=True))
    np.savez(tmp_path / "whole.npz", **whole)
    np.savez(tmp_path / "columns.npz", **columns)
    with (tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    logs = [read_log(path, *layouts.values(), False, space) for path in tmp_path.iterdir()]
    for log in logs:
        for found, expected in zip([*log.observation.values(), *log.action.values()], whole.values(), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-15)
    assert len({log.digest for log in logs}) == 1


def test_an_archive_is_never_unpickled_or_misaligned(tmp_path):
    np.savez(tmp_path / "log.npz", level=np.array([{}, {}]), flow=[1, 2], actions=[0, 0])
    with pytest.raises(StorageError, match="Python objects"):
        read_log(tmp_path / "log.npz", SEEN, DONE, False)
    np.savez(tmp_path / "log.npz", level=[1, 2, 3], flow=[1, 2, 3], actions=[0, 0])
    with pytest.raises(StorageError, match="needs 2 rows"):
        read_log(tmp_path / "log.npz", SEEN, DONE, False)


@pytest.mark.filterwarnings("ignore")
def test_a_data_set_that_minari_wrote(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def episode(levels, ended):
        seen, steps = np.array(levels, np.float32)[:, None], len(levels) - 1
        last = np.arange(steps) == steps - 1
        return EpisodeBuffer(
            observations={"level": seen, "flow": -seen}, actions=seen[:-1] / 8, rewards=list(levels[1:]),
            terminations=list(last & ended), truncations=list(last & (not ended)),
        )  # fmt: skip

    buffers = [episode([1, 2, 3], True), episode([4, 5, 6, 7], False)]
    made = minari.create_dataset_from_buffers(
        "tank/pid-v0", buffers, observation_space=SPACE, action_space=spaces.Box(-1, 1)
    )
    for source in ("tank/pid-v0", str(tmp_path / "tank/pid-v0"), made):
        assert is_log(source)
        log = read_log(source, SEEN, DONE, False)
        assert log.observation["level"][:, 0].tolist() == [1, 2, 4, 5, 6] == (8 * log.action["action"][:, 0]).tolist()
        assert log.reward.tolist() == [2, 3, 5, 6, 7]
        assert log.starts.tolist() == [1, 0, 1, 0, 0] and log.terminated.tolist() == [0, 1, 0, 0, 0]
    assert locate_log("tank/pid-v0") == str(tmp_path / "tank/pid-v0")
    with pytest.raises(StorageError, match="minari download tank/other-v0"):
        read_log("tank/other-v0", SEEN, DONE, False)
    with pytest.raises(StorageError, match="data set's action is"):
        read_log(made, SEEN, Layout.of(spaces.Box(-1, 1, (2,)), "action"), False)


def test_logs_are_told_from_controllers():
    assert all(map(is_log, ["a.csv", "A.CSV", "a.npz", "a.xlsx", "D4RL/door/human-v2"]))
    assert not any(map(is_log, ["random", "pid.py:Pid", "plant.control:pid", len, None]))
    with pytest.raises(StorageError, match="Save it as 'CSV UTF-8'"):
        read_log("a.xlsx", SEEN, DONE, False)
