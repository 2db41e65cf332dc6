"""The version of this release, and of its messages between server and sites."""

__version__ = "0.3.0"

# Raised whenever an instruction or a reply changes its meaning. Parties with different numbers refuse each other.
PROTOCOL = 7
