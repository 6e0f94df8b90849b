"""The command line. Each command is a module with a docstring for help, `declare(parser)` and `run(options)`."""
