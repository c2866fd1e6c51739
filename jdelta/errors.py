"""The errors that jdelta raises."""

from jdelta.notices import printable_lines


class JdeltaError(Exception):
    """The base of every error that jdelta raises on purpose."""

    def __str__(self) -> str:
        """The message, as text: it may quote a name in a file, or a server's answer."""
        return printable_lines(super().__str__())


class UsageError(JdeltaError, ValueError):
    """An argument, a setting or an input file is not usable."""


class MismatchError(JdeltaError, ValueError):
    """Two sets of tensors differ in their names, shapes or dtypes."""


class FormatError(JdeltaError):
    """Stored bytes are missing, damaged, or from a newer release."""


class DigestError(JdeltaError):
    """Weights do not have the digest that they should have."""

    restored: object = None
    """From `apply`: the old tree, whose donated arrays might otherwise be lost."""


class StoreError(JdeltaError):
    """The store failed, or did not answer in time."""


class ConflictError(JdeltaError):
    """Another publisher wrote this version first, or the stream was replaced."""


class WaitError(JdeltaError, TimeoutError):
    """A version did not appear within the timeout."""
