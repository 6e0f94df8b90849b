import warnings

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
import pytest

from upswing.core import programs
from upswing.core.clock import Clock
from upswing.core.errors import SettingError


@pytest.mark.parametrize("kept", [0, 100])
def test_a_torn_cache_entry_is_made_again(kept, tmp_path, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path)

    def run():
        def double(x):
            return 2 * x

        with programs.persistent_cache():
            assert programs.Program(jax.jit(double), Clock())(np.float32(3)) == 6
        (entry,) = (tmp_path / "compiled").glob("jit_double-*")
        return entry

    entry = run()
    entry.write_bytes(entry.read_bytes()[:kept])
    with warnings.catch_warnings(action="error"):
        made = run().stat()
        assert made.st_size > kept
        assert run().stat().st_mtime_ns == made.st_mtime_ns


def test_other_warnings_are_still_shown():
    with pytest.warns(UserWarning, match="mine"), programs.persistent_cache():
        warnings.warn("mine", stacklevel=1)


def test_a_program_that_cannot_fit_is_refused_before_it_runs(monkeypatch):
    monkeypatch.setattr(programs, "available_memory", lambda: 10**9)
    program = programs.Program(jax.jit(lambda x: jnp.outer(x, x)), Clock())
    # 20,000² numbers of four bytes.
    with pytest.raises(SettingError, match=r"needs 1\.6 GB of memory and 1\.0 GB is free"):
        program(np.zeros(20_000, np.float32))
