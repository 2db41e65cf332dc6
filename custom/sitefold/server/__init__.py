"""The server's side of a run, whatever carries its messages. Begin with `rounds.py`."""
