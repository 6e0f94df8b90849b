"""Write a policy as one ONNX file."""

from typing import Any

import upswing
from upswing.cli.flags import Parser


def declare(parser: Parser) -> None:
    parser.add_policy()
    parser.add_argument("--onnx", metavar="FILE", required=True, help="The file to write, ending in .onnx.")


def run(options: dict[str, Any]) -> None:
    policy = upswing.load_policy(options["policy"], allow_code=options.get("allow_code", False))
    upswing.export_onnx(policy, options["onnx"])
    print(f"{options['onnx']}\ninputs   {policy.encoder.layout}\noutputs  {policy.action_layout}")
