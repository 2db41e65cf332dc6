"""All that imports NVFlare: the controller, the executor, the kits, and the places where a job can run."""
