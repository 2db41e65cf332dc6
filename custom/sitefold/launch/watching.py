"""Passing a run's events on to a listener, and turning its end into a return or an error."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from sitefold.errors import InputError, RunError
from sitefold.messages import ERROR_TEXT
from sitefold.runs.events import Event
from sitefold.runs.folder import RunFolder
from sitefold.site.supervisor import failure_file

Listener = Callable[[Event], None]
_EXPLAINED_AT_THE_SITE = {ERROR_TEXT[kind] for kind in ("input", "crashed", "state", "private", "classes", "disk")}


def watch(events: Iterable[Event], folder: RunFolder, listener: Listener) -> None:
    """A site on this machine has its own account of a fault, which the server never sees. It is shown once."""
    accounts: list[str] = []
    end: Event = {"status": "failed", "error": "The server did not record the run's end.", "bad_input": False}
    for event in events:
        listener(event)
        if event["kind"] == "fault" and event["cause"] in _EXPLAINED_AT_THE_SITE:
            with suppress(OSError):
                account = failure_file(folder.site(event["site"]), event["round"]).read_text("utf-8").rstrip()
                if account not in accounts:
                    accounts.append(account)
                    listener({"kind": "account", "site": event["site"], "text": account})
        elif event["kind"] == "end":
            end = event
    if end["status"] != "completed":
        error = (InputError if end["bad_input"] else RunError)(end["error"])
        for account in accounts[-3:]:
            error.add_note(account)
        raise error
