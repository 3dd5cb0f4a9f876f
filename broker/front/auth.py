"""Who may connect. Only the tokens' hashes are kept."""

import hmac
import os
import secrets
from http import HTTPStatus

from websockets.datastructures import Headers

from broker import tenants
from broker.identity import Identity
from broker.settings import Settings, StartupError
from toolcell._shared.protocol import TOKEN_HEADER


class AuthError(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Authenticator:
    def __init__(self, token_sha256: bytes | None, operator: Identity) -> None:
        """Without a hash, a platform in front does the authenticating."""
        self.token_sha256, self.operator = token_sha256, operator
        self.tenants: dict[bytes, Identity] = {}  # By their tokens' hashes.

    def authenticate(self, headers: Headers) -> tuple[list[bytes], Identity]:
        """Return the hashes of the request's token and who holds it, or raise `AuthError`."""
        if self.token_sha256 is None:
            if "Origin" in headers:
                raise AuthError(HTTPStatus.FORBIDDEN, "With --no-auth, web pages may not connect.")
            return [], self.operator
        bearers = [value.partition(" ") for value in headers.get_all("Authorization")]
        offered = [token for scheme, _, token in bearers if scheme.lower() == "bearer"]
        alternatives = headers.get_all(TOKEN_HEADER)
        if len(bearers) <= 1 and len(alternatives) <= 1:
            for token in (*offered, *alternatives):
                hashes = tenants.digests(token.strip())
                if hmac.compare_digest(hashes[0], self.token_sha256):
                    return hashes, self.operator
                # The time that this takes can tell only of a hash, which is no help to a guess.
                if identity := self.find_tenant(hashes):
                    return hashes, identity
        raise AuthError(
            HTTPStatus.UNAUTHORIZED, "Send the token once, as `Authorization: Bearer TOKEN`."
        )

    def find_tenant(self, hashes: list[bytes]) -> Identity | None:
        return next((self.tenants[each] for each in hashes if each in self.tenants), None)


def digest(token: str) -> bytes:
    return tenants.digests(token)[0]


def given_token(settings: Settings) -> str | None:
    """Return the token from the environment or the file, if the operator gave one."""
    token, source = os.environ.pop("TOOLCELL_TOKEN", None), "TOOLCELL_TOKEN"
    if settings.token_file:
        if token is not None:
            raise StartupError("both TOOLCELL_TOKEN and --token-file are set. Keep one.")
        source = f"--token-file {settings.token_file}"
        try:
            token = settings.token_file.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartupError(f"{source} is not a readable UTF-8 file ({error}).") from None
    if token is None:
        return None
    if settings.microvm_hooks_port is not None:
        raise StartupError(
            f"{source} would be in every MicroVM's snapshot. Unset it: the run hook sets the token."
        )
    if settings.no_auth:
        raise StartupError(f"--no-auth would ignore {source}. Keep one.")
    if not (token := token.strip()):
        raise StartupError(f"{source} is empty. Put a token in it, or unset it to get one.")
    if not (token.isascii() and token.isprintable()):
        raise StartupError(f"{source} must be one line of ASCII, since it travels in a header.")
    return token


def new_token() -> str:
    return secrets.token_hex(24)
