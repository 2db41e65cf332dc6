"""A run's folder on disk: its checkpoints, records and status, and how a run in it is begun or resumed."""
