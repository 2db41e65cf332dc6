"""`python -m sitefold`: the command line."""

from sitefold.cli.main import main

if __name__ == "__main__":
    main()
