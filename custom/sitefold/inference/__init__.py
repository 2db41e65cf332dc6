"""Using a trained model: finding and rebuilding it, scoring it, and writing its predictions."""
