"""Studies, which compare variants over envs and seeds, and hyperparameter tuning."""
