"""The errors that jdelta raises."""

from jdelta.notices import printable_lines


class JdeltaError(Exception):
    """The base of every error that jdelta raises on purpose."""

    def __str__(self) -> str:
        """Returns the message made printable: it may quote a file or a server's answer."""
        return printable_lines(super().__str__())


class UsageError(JdeltaError, ValueError):
    """An error for an argument, a setting or an input file that is not usable."""


class MismatchError(JdeltaError, ValueError):
    """An error for two sets of tensors that differ in their names, shapes or dtypes."""


class FormatError(JdeltaError):
    """An error for stored bytes that are missing, damaged, or from a newer release."""


class DigestError(JdeltaError):
    """An error for weights that do not have the digest that they should have."""

    restored: object = None
    """The old tree, if `apply` raised this. Its donated arrays might otherwise be lost."""


class StoreError(JdeltaError):
    """An error for a store that failed, or did not answer in time."""


class ConflictError(JdeltaError):
    """An error for a version that another publisher wrote first, or a stream that was replaced."""


class WaitError(JdeltaError, TimeoutError):
    """An error for a version that did not appear within the timeout."""
