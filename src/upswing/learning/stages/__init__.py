"""The stages around an algorithm's update."""
