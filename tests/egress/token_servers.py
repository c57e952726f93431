"""Token servers that verify what they are sent: Authlib's own, and a GitHub Enterprise Server that uses PyJWT."""

import base64
import json
import time
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from urllib.parse import parse_qsl, urlsplit

import jwt
from authlib.oauth2 import rfc6749, rfc7523
from authlib.oauth2.rfc6749.requests import BasicOAuth2Payload
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from joserfc import jwk

from tests.egress.repositories import Git
from tests.servers import Handler, Server

CLIENT, CLIENT_SECRET, APP, INSTALLATION = "robot@example.com", "client-secret-value", 1234, 5678
GRANTED = {"contents": "write", "issues": "write"}


@cache
def rsa_key(name="right"):
    return rsa.generate_private_key(65537, 2048)


def pem(key, form="PKCS8", passphrase=None):
    lock = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
    return key.private_bytes(
        serialization.Encoding.PEM, getattr(serialization.PrivateFormat, form), lock
    ).decode()


def public_pem(key):
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_key().public_bytes(serialization.Encoding.PEM, form).decode()


@dataclass
class Client(rfc6749.ClientMixin):
    method: str
    key: object

    def get_client_id(self):
        return CLIENT

    def get_allowed_scope(self, scope):
        return scope

    def check_client_secret(self, secret):
        return secret == CLIENT_SECRET

    def check_endpoint_auth_method(self, method, endpoint):
        return method == self.method

    def check_grant_type(self, grant_type):
        return True

    def get_jwks(self):
        return jwk.import_key(
            public_pem(self.key), "RSA" if isinstance(self.key, rsa.RSAPrivateKey) else "EC"
        )


class JwtGrant(rfc7523.JWTBearerGrant):
    LEEWAY = 0

    def resolve_issuer_client(self, issuer):
        return self.server.query_client(issuer)

    def authenticate_user(self, subject):
        return subject

    def has_granted_permission(self, client, user):
        return True

    def get_audiences(self):
        return [self.request.uri]


class ClientGrant(rfc6749.ClientCredentialsGrant):
    TOKEN_ENDPOINT_AUTH_METHODS = ["client_secret_basic", "client_secret_post", "client_assertion_jwt"]


class ClientAssertion(rfc7523.JWTBearerClientAssertion):
    def __init__(self, url):
        super().__init__(leeway=0)
        self.url, self.used = url, []

    def get_audiences(self):
        return [self.url]

    def validate_jti(self, claims, jti):
        self.used.append(jti)
        return self.used.count(jti) == 1


class Request(rfc6749.OAuth2Request):
    args, form = {}, None


class Authorization(rfc6749.AuthorizationServer):
    def __init__(self, url, client):
        super().__init__(scopes_supported=["read", "write"])
        self.client, self.issued = client, {}
        self.register_grant(JwtGrant)
        self.register_grant(ClientGrant)
        self.register_client_auth_method("client_assertion_jwt", ClientAssertion(url))
        self.register_token_generator("default", lambda request=None, **_: {"access_token": uuid.uuid4().hex})

    def query_client(self, client_id):
        return self.client if client_id == CLIENT else None

    def save_token(self, token, request):
        self.issued[token["access_token"]] = request

    def create_oauth2_request(self, request):
        return request

    def handle_response(self, status, body, headers):
        return status, body

    def send_signal(self, *_, **__):
        pass


class Authlib(Handler):
    def route_token(self):
        request = Request("POST", self.server.token_url, headers=self.headers)
        request.form = dict(parse_qsl(self.body().decode()))
        request.payload = BasicOAuth2Payload(request.form)
        self.reply(*self.server.authorization.create_token_response(request))

    def fall_back(self):
        """Says what the token was asked for with."""
        request = self.server.authorization.issued.get(self.headers["Authorization"].removeprefix("Bearer "))
        self.reply(*(200, request.form) if request else (401,))


def authlib_server():
    server = Server(Authlib, "login", client=Client("client_secret_basic", rsa_key()))
    server.token_url = f"{server.url}/token"
    server.authorization = Authorization(server.token_url, server.client)
    return server


class GitHub(Git):
    """Its repositories are the bare ones in `root`/acme."""

    def route_api(self):
        path, body = urlsplit(self.path).path.removeprefix("/api/v3/"), self.body()
        if path == f"app/installations/{INSTALLATION}/access_tokens":
            return self.issue_token(json.loads(body))
        if path.startswith("app/"):
            return self.reply(404)
        if not (token := self.token()):
            return self.reply(401, {"message": "Bad credentials"}, Content_Type="application/json")
        listed = {"repositories": [{"name": name} for name in token["repositories"]]}
        return self.reply(200, listed, Content_Type="application/json")

    def issue_token(self, asked):
        server, signed = self.server, self.headers["Authorization"].removeprefix("Bearer ")
        try:
            claims = jwt.decode(
                signed, rsa_key().public_key(), ["RS256"], {"require": ["iat", "exp"]}, issuer=str(APP)
            )
        except jwt.InvalidTokenError:
            return self.reply(401)
        if claims["exp"] > time.time() + 600:
            return self.reply(401)
        installed = sorted(path.stem for path in (server.root / "acme").iterdir())
        token = {"repositories": installed, "permissions": GRANTED} | asked
        if not (
            set(token["repositories"]) <= set(installed) and token["permissions"].keys() <= GRANTED.keys()
        ):
            return self.reply(422)
        lifetime = server.lifetimes.pop() if server.lifetimes else 3600
        token |= {"token": f"ghs_{uuid.uuid4().hex}", "until": int(time.time() + lifetime)}
        server.tokens[token["token"]] = token
        expires_at = f"{datetime.fromtimestamp(token['until'], UTC):%Y-%m-%dT%H:%M:%SZ}"
        return self.reply(201, {"token": token["token"], "expires_at": expires_at})

    def token(self):
        scheme, _, value = (self.headers["Authorization"] or "").partition(" ")
        if scheme == "Basic":
            value = base64.b64decode(value).decode().removeprefix("x-access-token:")
        token = self.server.tokens.get(value)
        return token if token and time.time() < token["until"] else None

    def fall_back(self):
        url, body, token = urlsplit(self.path), self.body(), self.token()
        if not token:
            self.reply(401, WWW_Authenticate='Basic realm="GitHub"')
        elif url.path.split("/")[2].removesuffix(".git") not in token["repositories"]:
            self.reply(404)
        elif "receive-pack" in self.path and token["permissions"].get("contents") != "write":
            self.reply(403)
        else:
            self.serve(url, body)
