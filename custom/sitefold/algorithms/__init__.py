"""Federated algorithms, a file each, and the steps that tensors pass between a site and the server."""
