"""The command line. Each command is a function that adds its flags, reads them and acts. Its docstring is its help."""
