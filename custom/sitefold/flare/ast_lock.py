"""Works round a fault of early Python 3.11 and 3.12 that would end a run at random.

Two threads that parse at once can raise "AST constructor recursion depth mismatch". NumPy parses each array's header,
and NVFlare receives arrays on several threads.
"""

import ast
import sys
import threading
from functools import cache, wraps
from typing import Any


@cache
def parse_on_one_thread_at_a_time() -> None:
    if sys.version_info >= (3, 13):
        return
    parse, lock = ast.parse, threading.RLock()

    @wraps(parse)
    def locked_parse(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return parse(*args, **kwargs)

    ast.parse = locked_parse
