"""What commlayer raises, apart from ``TypeError`` and ``ValueError`` for a bad argument."""

SECRET_CURE = "Give all hosts the same secret setting, as with the variable COMMLAYER_SECRET."
_LONGEST_QUOTING_MESSAGE = 1500


class CommError(RuntimeError):
    """The base of commlayer's errors."""


class _Quoting(CommError):
    """An error that may quote a file. A long message loses its middle, since the place and the cure are at its ends."""

    def __init__(self, message: str = "") -> None:
        half = _LONGEST_QUOTING_MESSAGE // 2
        super().__init__(message if len(message) <= 2 * half else f"{message[:half]} [...] {message[-half:]}")


class ConfigError(_Quoting):
    """A setting is unknown or wrong, or commlayer is used while it is not open."""


class LaunchError(_Quoting):
    """The ranks cannot be started, cannot find each other, or do not fit the machine."""


class BackendUnavailableError(CommError):
    """A backend cannot start here. ``reason`` says why, and ``fix`` what to run, where something helps."""

    def __init__(self, reason: str, fix: str | None = None) -> None:
        super().__init__(reason, fix)
        self.reason = reason
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.reason} To fix it: {self.fix}" if self.fix else self.reason


class UnsupportedError(CommError):
    """The request is valid, but this backend cannot carry it out."""


class MismatchError(CommError):
    """Ranks made calls that do not fit together."""


class CommTimeoutError(CommError):
    """A peer did not arrive within the ``timeout`` setting."""


class PeerLostError(CommError):
    """A peer died or closed while this rank still needed it."""


class CheckpointError(_Quoting):
    """A checkpoint cannot be written or read. It is raised on every rank."""


def first_line(error: BaseException) -> str:
    """Return a library's message without the stack trace or advice that follows it."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
