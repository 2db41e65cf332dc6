"""A site's side of a run: its answer to each message, its model and its state. Begin with `site.py`."""
