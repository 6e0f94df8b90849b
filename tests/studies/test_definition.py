import gymnasium
import pytest

from upswing.core.errors import SettingError
from upswing.settings.algorithms import ReplaySettings
from upswing.settings.fields import settings_of
from upswing.settings.run import NetworkSettings
from upswing.storage.config_file import read_toml
from upswing.studies.definition import PUBLISHED, read_study

TEXT = """envs = ["Pendulum-v1", "CartPole-v1"]
seeds = 2
seed = 7
gamma = 0.5
epochs = 1

[grid]
clip_range = [0.1, 0.3]

[per_env.CartPole-v1]
gamma = 0.6
epochs = 2

[variants."a é"]
algo = "ppo"
epochs = 3
clip_range = 0.2

[variants.b]
grid.hidden_sizes = [[4], [4, 8]]
"""


def read(tmp_path, text, encoding="utf-8", **overrides):
    (tmp_path / "study.toml").write_bytes(text.encode(encoding))
    return read_study(tmp_path / "study.toml", overrides)


def test_a_grid_over_a_bound_names_each_variant_by_it():
    def variants(**table):
        recipes = read_study({"envs": ["Pendulum-v1"], "algo": "ppo", **table}, {}).recipes
        return {variant: list(recipe.config.values()["constraints"]) for (_, variant), recipe in recipes.items()}

    tight, loose, smooth = "sum(terminated) <= 1%", "sum(terminated) <= 5%", "mean(action_change) <= 0.1"
    assert variants(constraints=[tight, smooth]) == {"ppo": [tight, smooth]}
    assert variants(grid={"constraints": [[], tight]}) == {"ppo unconstrained": [], f"ppo {tight}": [tight]}
    both = variants(grid={"constraints": [[smooth, tight], [smooth, loose]]})
    assert both == {f"ppo {tight}": [smooth, tight], f"ppo {loose}": [smooth, loose]}
    with pytest.raises(SettingError, match="would replace those at the top"):
        variants(constraints=[smooth], grid={"constraints": [tight, loose]})


def test_grids_multiply_and_later_layers_win(tmp_path):
    study = read(tmp_path, TEXT, steps="1e3")
    assert study.seeds == [7, 8]
    assert [variant for env, variant in study.recipes if env == "CartPole-v1"] == [
        "a é",
        *(f"b clip_range={clip} hidden_sizes={sizes}" for clip in (0.1, 0.3) for sizes in ("4", "4,8")),
    ]

    def values(env, variant):
        found = study.recipes[env, variant].config.values()
        return [found[name] for name in ("algo", "gamma", "epochs", "clip_range", "hidden_sizes", "steps")]

    assert values("CartPole-v1", "a é") == ["ppo", 0.6, 3, 0.2, (64, 64), 1000]
    assert values("Pendulum-v1", "b clip_range=0.3 hidden_sizes=4,8") == ["penalty-ppo", 0.5, 1, 0.3, (4, 8), 1000]


def test_a_file_saved_on_windows_is_the_same_study(tmp_path):
    plain, windows = read(tmp_path, TEXT), read(tmp_path, TEXT.replace("\n", "\r\n"), "utf-8-sig")
    assert windows == plain


def test_a_label_never_names_a_value_that_was_not_run(tmp_path):
    with pytest.raises(SettingError, match="grid varies clip_range"):
        read(tmp_path, TEXT, clip_range=0.5)
    study = read_study({"envs": ["Pendulum-v1"], "grid": {"algo": ["ppo", "trpo"]}}, {})
    assert [variant for _, variant in study.recipes] == ["algo=ppo", "algo=trpo"]


def test_a_variants_config_brings_its_settings_but_not_its_budget(tmp_path):
    (tmp_path / "best.toml").write_text("env = 'Acrobot-v1'\nsteps = 5\ngamma = 0.9\nmax_episode_steps = 7")
    study = read(tmp_path, "envs = ['Pendulum-v1']\nsteps = 9\ngamma = 0.5\n[variants.a]\nconfig = 'best.toml'")
    found = study.recipes["Pendulum-v1", "a"].config.values()
    assert [found[name] for name in ("env", "steps", "gamma", "max_episode_steps")] == ["Pendulum-v1", 9, 0.9, 7]


@pytest.mark.parametrize("env", ["sims/tank.py:Tank", "tank_plant:TankPlant-v0"])
def test_the_users_modules_are_tracked_wherever_they_are(tmp_path, monkeypatch, env):
    lazy = "def Tank():\n    import numpy\n    from tank_common.physics import DRAG"
    register = "import gymnasium\ngymnasium.register('TankPlant-v0', 'tank_plant.tank:Tank')"
    texts = {"sims/tank.py": lazy, "tank_plant/tank.py": lazy, "tank_plant/__init__.py": register}
    for name, text in (texts | {"tank_common/physics.py": "DRAG = 1", "tank_common/unused.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    (recipe,) = read(tmp_path, f"envs = ['{env}']").recipes.values()
    assert {file.name for file in recipe.files.paths} - {"__init__.py"} == {"tank.py", "physics.py"}


def test_an_env_may_be_a_spec():
    spec = gymnasium.make("Pendulum-v1", g=3.0).spec
    ((label, _), recipe), *_ = read_study({"envs": [spec]}, {}).recipes.items()
    assert label == "Pendulum-v1" and recipe.config.env.kwargs == {"g": 3.0}


def test_a_grid_reaches_the_envs_own_arguments():
    table = {"envs": ["Pendulum-v1"], "env_kwargs": {"a": 1, "g": 1}, "grid": {"env_kwargs": {"g": [5, 9]}}}
    recipes = read_study(table, {}).recipes.values()
    assert [recipe.config.env_settings.env_kwargs for recipe in recipes] == [{"a": 1, "g": 5}, {"a": 1, "g": 9}]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("envs =", "env =", "It lists envs"),
        ('"Pendulum-v1"', '"Pendulm-v1"', "Pendulum-v1"),
        ("seeds = 2", "seeds = [1, 1]", "one seed twice"),
        ("gamma = 0.5", "gama = 0.5", "Did you mean 'gamma'"),
        ("gamma = 0.5", "gamma = [0.5, 0.9]", r"\[grid\] table"),
        ("[0.1, 0.3]", "0.1", "a list of values"),
        ("[0.1, 0.3]", str(list(range(20_000))), "more than 100,000 runs"),
        ("per_env.CartPole-v1", "per_env.Cartpole-v1", "Did you mean 'CartPole-v1'"),
        ('"a é"', "lr0.1", "needs quotes"),
        ('algo = "ppo"', "seeds = 3", "cannot go in a variant"),
        ("variants.b", "varients.b", "Did you mean 'variants'"),
        ("grid.hidden", "grids.hidden", "Did you mean 'grid'"),
        ("gamma = 0.5", "baseline = 'b'", r"\[analysis\] table"),
        ("gamma = 0.6", "seed = 3", "cannot go in"),
        ("gamma = 0.5", "score_episodes = 0", "score_episodes is 0"),
        ("[grid]", "[analysis]\nbaseline = 'c'\n[grid]", "names the variant 'c'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named(tmp_path, old, new, words):
    with pytest.raises(SettingError, match=words):
        read(tmp_path, TEXT.replace(old, new))


def test_the_suite_has_two_halves_that_share_no_task_and_sets_nothing_that_learns():
    halves = {half: read_toml(PUBLISHED / f"suite-{half}.toml")["envs"] for half in ("development", "held-out")}
    assert not set(halves["development"]) & set(halves["held-out"])
    for half, envs in halves.items():
        installed = [env for env in envs if not env.startswith(("shimmy:", "popgym:"))]
        study = read_study(f"suite-{half}", {"envs": installed})
        assert {variant for _, variant in study.recipes} > {"penalty-ppo", "replay", "random", "zero"}
        given = {name for recipe in study.recipes.values() for name in recipe.config.given}
        assert not given & {*settings_of(ReplaySettings), *settings_of(NetworkSettings)}


def test_the_built_in_studies_have_their_published_size():
    studies = {file.stem: read_study(file.stem, {}) for file in PUBLISHED.glob("*.toml") if "suite" not in file.stem}
    sizes = {name: (len(study.recipes), len(study.seeds)) for name, study in studies.items()}
    assert (sizes["surrogates"], sizes["penalty-ppo-paper"]) == ((7 * 11, 3), (4, 20))
    configs = [recipe.config for one in studies.values() for recipe in one.recipes.values()]
    assert {(x.run.deliver, bool(x.constraints)) for x in configs} == {("last", False), ("best", True)}
    assert not set(studies["penalty-ppo-paper"].seeds) & set(studies["penalty-ppo-readings"].seeds)
    with pytest.raises(SettingError, match="Did you mean 'surrogates'"):
        read_study("surogates", {})
