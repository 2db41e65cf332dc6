"""Settings, validated once at the edge. Nothing here imports torch."""
