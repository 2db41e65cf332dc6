"""Differential privacy and secure aggregation: the maths, the cryptography and the records, with no transport."""
