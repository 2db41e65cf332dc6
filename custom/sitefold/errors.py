"""The errors that Sitefold reports as a message, without a traceback."""


class SitefoldError(Exception):
    """The base of Sitefold's errors: an expected failure, whose message names the cause and the cure."""

    exit_status = 1  # of the `sitefold` command
    kind = "crashed"  # all that the server learns of it, when it happens at a site


class InputError(SitefoldError):
    """The settings, data or arguments are wrong."""

    exit_status = 2  # of the `sitefold` command
    kind = "input"  # all that the server learns of it, when it happens at a site


class RunError(SitefoldError):
    """A run that started and could not finish."""


class BadUpdate(SitefoldError):
    """A site's update that must not reach the sum."""


class NotFinite(BadUpdate):
    """An update holds NaN or infinity."""


class ForeignClass(InputError):
    """A site has a class that the run's list lacks."""

    kind = "classes"


class WrongBase(InputError):
    """The files of a pretrained model cannot be had, or are not those that the run pinned."""

    kind = "base"


class Refused(InputError):
    """The job does less than this site's `[require]` asks."""

    kind = "require"


class OutOfBounds(InputError):
    """The job names a file outside `require.data_under`."""

    kind = "path"


class Unfiltered(InputError):
    """The job would send what this site's NVFlare filters cannot read."""

    kind = "filter"


class OutOfRange(RunError):
    """An update does not fit the numbers of a secure sum."""

    kind = "range"


class ProtocolError(RunError):
    """The server's part of a secure sum is not as the protocol has it."""

    kind = "protocol"


class StateError(RunError):
    """A site cannot read or write its saved state."""

    kind = "state"


class NotShared(SitefoldError):
    """A site's own file does not allow what it is asked for."""

    kind = "private"
