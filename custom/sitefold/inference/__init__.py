"""What `sitefold predict` writes: one file for each kind of result."""
