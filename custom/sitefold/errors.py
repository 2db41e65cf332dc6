"""The errors that Sitefold reports as a message, without a traceback."""


class SitefoldError(Exception):
    """An expected failure. The message names the cause and the cure."""

    exit_status = 1


class InputError(SitefoldError):
    """Bad settings, data or arguments."""

    exit_status = 2


class RunError(SitefoldError):
    """A run that started and could not finish."""


class BadUpdate(SitefoldError):
    """A site's update that must not reach the sum."""
