"""`python -m sitefold.site.rank`: apart from `worker`, so that a script's imports find that module, not a copy."""

from sitefold.site.worker import main

if __name__ == "__main__":
    main()
