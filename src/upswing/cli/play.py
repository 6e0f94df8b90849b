"""Watch a policy in a window, or record it."""

import upswing
from upswing.cli.flags import Parser
from upswing.core.types import Table


def declare(parser: Parser) -> None:
    parser.add_policy()
    parser.add_argument("--video", metavar="FILE", help="Write a .gif or an .mp4, and open no window.")
    parser.add_episodes(default=1, cap=1000)


def run(options: Table) -> None:
    print(f"mean return {upswing.play(**options)}")
    if "video" in options:
        print(f"video {options['video']}")
