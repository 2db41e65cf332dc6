"""`python -m sitefold.site.rank`: apart from `worker`, so that a script's imports find that module, not a copy."""

import gc

if __name__ == "__main__":
    gc.disable()  # torch's import makes many objects that all live on, and the collector would walk them many times
    from sitefold.site.worker import main

    gc.freeze()
    gc.enable()
    main()
