"""The exceptions that users see."""

from dramatiq.middleware import Interrupt, MiddlewareError


class DeclarationError(MiddlewareError, ValueError):
    """A chain, an option or the middleware is set up wrongly.

    It is a `MiddlewareError` because Dramatiq swallows any other exception that a hook raises.
    """


class BackendError(Exception):
    """The backend could not be reached, or refused the call. A write may or may not have landed."""


class ChainNotFound(LookupError):
    """No chain or step has this name."""


class LeaseLost(Interrupt):
    """This pass no longer holds its lease, so another worker may be running it."""


class PassCancelled(Interrupt):
    """An operator cancelled this pass."""
