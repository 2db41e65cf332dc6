"""What a model learns: the tasks of `built_in.py`, and their losses and predictions. Begin with `objective.py`."""
