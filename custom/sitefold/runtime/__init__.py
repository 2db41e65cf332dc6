"""A site's processes: its devices, its nodes, its ranks, and the supervisor that keeps them running."""
