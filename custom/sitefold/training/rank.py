"""`python -m sitefold.training.rank`: apart from `worker`, so that a script's imports find that module, not a copy."""

import os

from sitefold.runtime.fork_client import FOLDER_VARIABLE
from sitefold.runtime.memory import lasting_imports, reread_malloc_variables

with lasting_imports():
    import torch
    from threadpoolctl import threadpool_limits

    from sitefold.training.worker import main


def _start_afresh() -> None:
    """What libraries settle as they load. For a forked rank, that was in another environment, and once for all."""
    reread_malloc_variables()
    torch.default_generator.seed()
    threads = int(os.environ["OMP_NUM_THREADS"])
    if threads > 1:
        asked = os.environ.get("OPENBLAS_NUM_THREADS", "")
        threadpool_limits(int(asked) if asked.isdecimal() else threads, "blas")
    # MKL takes no more threads than there are real cores, and a CPU's bits depend on how many.
    torch.set_num_threads(min(threads, torch.get_num_threads()) if torch.backends.mkl.is_available() else threads)


if __name__ == "__main__":
    os.environ.pop(FOLDER_VARIABLE, None)  # what a script starts is no part of this run
    _start_afresh()
    main()
