"""The settings: their schema, reading and layering them, and the checks on them. Nothing here imports torch."""
