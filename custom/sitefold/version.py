__version__ = "0.1.0"

# Raised whenever a task or a reply changes its meaning. Parties with different numbers refuse each other.
PROTOCOL = 2
