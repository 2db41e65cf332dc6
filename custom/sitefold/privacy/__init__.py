"""Differential privacy (`dp_*`, on Opacus) and secure aggregation (`secure_sum*`), with no transport."""
