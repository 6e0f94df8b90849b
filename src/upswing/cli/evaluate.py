"""Score a policy on fresh episodes."""

import contextlib
import dataclasses
import json
import sys

import upswing
from upswing.cli.flags import Parser
from upswing.core.types import Table


def declare(parser: Parser) -> None:
    parser.add_policy()
    parser.add_episodes(default=100, cap="10000, and only if the env is endless")
    parser.add_argument("--num-envs", metavar="N", help="Copies that play at once. (default: 10; 1 if the run had 1)")
    parser.add_env_settings("workers", "env_restarts")
    parser.add_argument("--json", action="store_true", help="Print JSON, with mean_return and returns.")


def run(options: Table) -> None:
    as_json = options.pop("json", False)
    # What an env prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        result = upswing.evaluate(**options)
    summary = {"mean_return": result.mean_return, "standard_error": result.standard_error}
    print(json.dumps(summary | dataclasses.asdict(result)) if as_json else f"mean return {result}")
