"""A mock identity provider on loopback, with real keys and signatures."""

from functools import cache

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

AUDIENCE = "callgate"
DISCOVERY = "/realm/.well-known/openid-configuration"
_MAKERS = {
    "ES256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "RS256": lambda: rsa.generate_private_key(65537, 2048),
    "PS256": lambda: rsa.generate_private_key(65537, 2048),
    "EdDSA": ed25519.Ed25519PrivateKey.generate,
}


@cache
def private_key(key_id, algorithm="ES256"):
    return _MAKERS[algorithm]()


def public_jwk(key_id, algorithm="ES256"):
    public = private_key(key_id, algorithm).public_key()
    return {**jwt.get_algorithm_by_name(algorithm).to_jwk(public, as_dict=True), "kid": key_id}


class IdentityProvider:
    def __init__(self, service, clock):
        self.service = service
        self.issuer = f"{service.url}/realm"
        self.metadata = {"issuer": self.issuer, "jwks_uri": f"{service.url}/keys"}
        self._clock = clock
        service.always(DISCOVERY, self.metadata)
        self.publish(public_jwk("first"))

    def settings(self, **more):
        return {"issuer": self.issuer, "audience": AUDIENCE, **more}

    def publish(self, *keys):
        self.service.always("/keys", {"keys": keys})

    @property
    def fetches(self):
        return sum(request.target == "/keys" for request in self.service.received)

    def token(self, *, kid="first", algorithm="ES256", key=None, typ="JWT", **claims):
        """A claim that is given as None is left out."""
        claims = {"iss": self.issuer, "aud": AUDIENCE, "sub": "robot", "exp": self._clock.now() + 86_400, **claims}
        claims = {name: value for name, value in claims.items() if value is not None}
        key = None if algorithm == "none" else key or private_key(kid, algorithm)
        return jwt.encode(claims, key, algorithm, {"typ": typ} | ({"kid": kid} if kid else {}))
