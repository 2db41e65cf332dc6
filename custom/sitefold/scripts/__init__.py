"""The public API for a user's own training script."""
