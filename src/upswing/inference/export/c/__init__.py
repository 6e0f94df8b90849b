"""Exporting a policy as C99: a header, a source file and test vectors."""
