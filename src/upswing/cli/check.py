"""Say what is wrong with an env, how to fix it, and how fast it is."""

import upswing
from upswing.cli.flags import Parser
from upswing.core.types import Table


def declare(parser: Parser) -> None:
    parser.add_argument("env", metavar="ENV", help="A Gymnasium id, package.module:Name or file.py:Name.")
    parser.add_argument("--steps", metavar="N", help="Random steps to take, for at most 10 s. (default: 5000)")
    parser.add_argument(
        "--num-envs", metavar="N", help="Copies to try side by side; 1 if only one can exist. (default: 2)"
    )
    parser.add_env_settings("env_kwargs", "max_episode_steps", "observation_keys", "action_masks")
    parser.add_env_settings("sharing", "central_critic", "self_play")


def run(options: Table) -> int:
    report = upswing.check(**options)
    for level, message in report.findings:
        print(f"{level}: {message}")
    if report.ok:
        print(f"speed: {report.steps_per_second:,.0f} steps/s ({report.steps:,} steps, {report.episodes:,} episodes)")
        if report.compiled:
            print("That is one step per call. Training compiles whole rollouts of a JAX env, and is far faster.")
    print(f"{report.env} {'can' if report.ok else 'cannot'} be trained on{'' if report.ok else ' yet'}.")
    return 0 if report.ok else 1
