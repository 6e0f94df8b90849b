"""The `export` command."""

from pathlib import Path

import upswing
from upswing.cli.flags import Parser


def export(parser: Parser, words: list[str]) -> None:
    """Write a policy as one ONNX file."""
    parser.add_policy()
    parser.add_argument("--onnx", metavar="FILE", required=True, help="The file to write, ending in .onnx.")
    options = parser.read(words)
    from upswing.inference.export.onnx import onnx_files, ports

    policy = upswing.load_policy(options["policy"], allow_code=options.get("allow_code", False))
    upswing.export_onnx(policy, options["onnx"])
    for file, own in onnx_files(policy, Path(options["onnx"])).items():
        print(file)
        for side, leaves in zip(("input", "output"), ports(own), strict=True):
            for name, leaf in leaves.items():
                print(f"{side:<8}{name}: {leaf.dtype}[{', '.join(map(str, ('batch', *leaf.shape)))}]")
