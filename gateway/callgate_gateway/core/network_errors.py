"""Why a connection failed, in a sentence that names no address and quotes nobody, so that agents may read it too."""

import errno
import socket
import ssl
from collections.abc import Iterator

from callgate_gateway.core.tls import in_words

# By OpenSSL's X509_V_ERR codes. Its own words for a wrong name would quote the host.
_UNTRUSTED = "is not signed by a trusted authority"
_CERTIFICATE_FAULTS = {
    9: "is not valid yet",
    10: "has expired",
    23: "is revoked",
    **dict.fromkeys((2, 7, 18, 19, 20, 21), _UNTRUSTED),
    **dict.fromkeys((62, 64), "is for another host name"),
}
_CERTIFICATE_ALERTS = {
    "ALERT_CERTIFICATE_REQUIRED": "The server requires a client certificate.",
    "ALERT_CERTIFICATE_EXPIRED": "The server refused the client certificate, which has expired.",
    "ALERT_CERTIFICATE_REVOKED": "The server refused the client certificate, which is revoked.",
    "ALERT_UNKNOWN_CA": "The server refused the client certificate, whose authority it does not trust.",
    **dict.fromkeys(
        ("ALERT_BAD_CERTIFICATE", "ALERT_CERTIFICATE_UNKNOWN", "ALERT_UNSUPPORTED_CERTIFICATE"),
        "The server refused the client certificate.",
    ),
}


class Unreachable(OSError):
    """The request provably never reached the server. Its text says why."""


def describe_network_error(error: BaseException, peer: str = "server") -> str:
    """For an error of aiohttp, httpx or a socket. `peer` is what was being connected to."""
    if refusal := certificate_refusal(error):
        return refusal
    for cause in _causes(error):
        match cause:
            case Unreachable():
                return str(cause)
            case ssl.SSLCertVerificationError(verify_code=code):
                fault = _CERTIFICATE_FAULTS.get(code, f"is not valid: X.509 error {code}")
                return f"The {peer}'s TLS certificate {fault}."
            case ssl.SSLError(reason="WRONG_VERSION_NUMBER" | "RECORD_LAYER_FAILURE"):
                return f"The {peer} does not speak TLS on that port."
            case ssl.SSLError(reason=str(reason)) if reason.endswith("ALERT_HANDSHAKE_FAILURE"):
                return f"The {peer} refused the TLS handshake; it may require a client certificate."
            case ssl.SSLError(reason=str()):
                return f"The TLS handshake with the {peer} failed: {in_words(cause)}."
            case socket.gaierror():
                return f"The {peer}'s host name was not found."
            case ConnectionRefusedError() | OSError(errno=errno.ECONNREFUSED):
                return f"The {peer} refused the connection."
            case TimeoutError():
                return f"The connection to the {peer} timed out."
            case OSError(errno=errno.EHOSTUNREACH | errno.ENETUNREACH):
                return f"There is no route to the {peer}."
            case OSError(errno=errno.EMFILE | errno.ENFILE):
                return "The gateway has too many open files."
            case ConnectionResetError() | BrokenPipeError():
                return f"The {peer} closed the connection."
    return f"The connection to the {peer} failed."


def certificate_refusal(error: BaseException) -> str | None:
    """In TLS 1.3 this arrives after the client's handshake has ended. The server has still read no request."""
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLError) and (reason := getattr(cause, "reason", None)):
            return _CERTIFICATE_ALERTS.get(reason.partition("_")[2])
    return None


def proxy_refusal(status: int) -> str:
    if status in (401, 407):
        return f"The proxy wants a login, or refused the one given: HTTP {status}."
    return f"The proxy {'could not reach the server' if status >= 500 else 'refused the request'}: HTTP {status}."


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(16):  # A chain can be a cycle.
        if error is None:
            return
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
