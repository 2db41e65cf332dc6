"""How a run ended, for a command that was not there to see it."""

from typing import Any

from sitefold.runs import audit
from sitefold.runs.events import Event
from sitefold.runs.folder import RunFolder, read_lines

_DIED = "Its processes ended without a word, as when they are killed or the machine restarts. Go on with --resume."
_LAST_BYTES = 2**20


def record_end(folder: RunFolder, status: str, error: str, bad_input: bool = False) -> None:
    """For a run whose server could not. Any other keeps its own ending."""
    if (result := folder.read_result())["status"] == "running":
        folder.amend_result(status=status, error=error, bad_input=bad_input)
        record = [] if "on_server" in result else read_lines(folder.audit)[0]
        if record and record[-1]["kind"] not in ("end", "fork"):
            audit.write_end(folder, status, result.get("rounds_completed", 0))


def final_result(folder: RunFolder) -> dict[str, Any]:
    """The result of a run that nothing holds any more."""
    result = folder.read_result()
    return result | {"status": "interrupted", "error": _DIED} if result["status"] == "running" else result


def end_event(folder: RunFolder) -> Event:
    result = final_result(folder)
    size = folder.events.stat().st_size if folder.events.exists() else 0
    latest = read_lines(folder.events, max(0, size - _LAST_BYTES))[0]
    own = [e for e in latest if isinstance(e, dict) and e["kind"] == "end" and e["error"] == result["error"]]
    bad_input = own[-1]["bad_input"] if own else result.get("bad_input", False)
    failed = result["status"] == "failed"
    return {"kind": "end", "status": result["status"], "error": result["error"], "bad_input": failed and bad_input}
