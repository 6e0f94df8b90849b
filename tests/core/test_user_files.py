import hashlib
import sys

import pytest

from upswing.core import references
from upswing.studies.recipe import Recipe
from upswing.training.config import resolve_config

HEAD = "import importlib, importlib.util, os, sys\nfrom fake_envs import Counter\n"
FAR = "sys.path.insert(0, os.path.join(os.path.dirname(__file__), '..', 'lib'))\n"
BY_PATH = """
spec = importlib.util.spec_from_file_location("rates", os.path.dirname(__file__) + "/../lib/rates.py")
spec.loader.exec_module(rates := importlib.util.module_from_spec(spec))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(text, place):
        for path, content in (("env/plant.py", f"{HEAD}{text}\nPlant = Counter"), (place, "PAY = 1")):
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(content)
        return f"{tmp_path}/env/plant.py:Plant"

    yield write
    sys.modules.pop("rates", None)


def recipe(env):
    return Recipe.checked(resolve_config({"env": env, "env_kwargs": {"model": "rates"}}), ())


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (FAR + "import rates", "lib/rates.py"),
        (FAR + "PAY = importlib.import_module('RATES'.lower()).PAY\nsys.path.pop(0)", "lib/rates.py"),
        (BY_PATH, "lib/rates.py"),
        ("def late(): importlib.import_module('tariff')", "env/tariff.py"),
        ("def late(name='tariff'): importlib.import_module(name)", "env/tariff.py"),
        ("def late(model): importlib.import_module(f'models.{model}')", "env/models/rates.py"),
    ],
)
def test_a_cell_depends_on_modules_that_no_plain_import_names(text, place, project, tmp_path):
    env = project(text, place)
    earlier = recipe(env).identity
    (tmp_path / "env" / "unused.py").touch()
    assert recipe(env).differences(earlier) == []
    (tmp_path / place).write_text("PAY = 20")
    assert recipe(env).differences(earlier) == ["code"]


def test_a_file_is_loaded_again_when_a_module_elsewhere_has_changed(project, tmp_path):
    pay = project(FAR + "from rates import PAY", "lib/rates.py").replace(":Plant", ":PAY")
    assert references.load(pay) == 1
    (tmp_path / "lib" / "rates.py").write_text("PAY = 20")
    assert references.load(pay) == 20


def test_a_released_cell_goes_on_though_more_files_now_count(project, tmp_path):
    now = recipe(project("def late(): importlib.import_module('tariff')", "env/tariff.py"))
    digests = [hashlib.sha256(file.read_bytes()).digest() for file in now.files.paths if file.name != "tariff.py"]
    assert len(digests) == len(now.files.paths) - 1
    released = {name: value for name, value in now.identity.items() if name != "deliver"}
    assert now.differences(released | {"code": hashlib.sha256(b"".join(digests)).hexdigest()[:16]}) == []
