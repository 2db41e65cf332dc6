"""The programs that race.py runs against Sitefold, each written as its own documentation teaches."""
