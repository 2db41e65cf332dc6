"""Federated algorithms, and the steps that change an update on its way. Begin with `base.py`."""
