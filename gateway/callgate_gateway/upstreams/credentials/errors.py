"""Why a call has no token."""


class NoToken(Exception):
    """Its text is a clause for the agent and the operator, and quotes nothing that the issuer wrote."""

    def __init__(self, cause: str, *, transient: bool = False, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.transient, self.retry_after = transient, retry_after


class NotSignedIn(NoToken):
    """The user can put it right by signing in."""


class NotEntitled(NoToken):
    """The caller has no JWT that the issuer will exchange."""
