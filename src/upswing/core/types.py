"""Type aliases that several layers share."""

import os
from typing import Any

Table = dict[str, Any]
"""Values by name whose types are known only once they are parsed: settings, keywords, a TOML table, a JSON object."""
PathLike = str | os.PathLike[str]
EnvLike = object
"""Any way to give an env: an id, a spec, `file.py:Name`, a class, a factory or an instance."""
