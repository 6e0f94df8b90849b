import ast
import inspect

import upswing


def test_type_checkers_and_star_imports_see_the_same_names():
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(upswing))) if isinstance(node, ast.ImportFrom)]
    declared = {alias.asname: node.module for node in imports for alias in node.names if alias.asname}
    loaded = {}
    exec("from upswing import *", loaded)
    assert {name: value.__module__ for name, value in loaded.items() if name != "__builtins__"} == declared
