"""The built-in trainer and `evaluate()`: what a site does with its model and its data."""
