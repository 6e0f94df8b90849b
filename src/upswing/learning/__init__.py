"""Learning from a rollout: the stages around an algorithm's update, compiled as one program."""
