"""One module for each format that a policy can be exported to."""
