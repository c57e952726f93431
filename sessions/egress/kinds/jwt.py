"""The JWT bearer grant (RFC 7523, section 2.1), as Google service accounts use it."""

import time
from urllib.parse import urlencode

from sessions.egress.credential_fields import header_value, https_url, optional
from sessions.egress.kinds import private_keys, tokens
from sessions.egress.kinds.base import Kind
from sessions.models import Credential

GRANT = "urn:ietf:params:oauth:grant-type:jwt-bearer"
# Servers refuse an assertion from the future, and some one that lasts over three minutes.
BACKDATED_SECONDS, ASSERTION_SECONDS = 30, 180


class JwtBearer(Kind):
    options = {
        "token_url": https_url,
        "issuer": header_value,
        **dict.fromkeys(("subject", "scope", "audience", "key_id"), optional(header_value)),
    }
    secrets = {"private_key": private_keys.private_key}
    required_options = ("token_url", "issuer")
    destinations = ("hosts", "token_url")

    def request_token(self, credential: Credential, secrets: dict[str, str]) -> tokens.Token:
        # Imported late: it adds 0.1 s to every start.
        from authlib.oauth2.rfc7523 import JWTBearerGrant

        options, key = credential.options, secrets["private_key"]
        # Google reads the scope from the assertion, and RFC 7521 from the form.
        scope = {"scope": options["scope"]} if "scope" in options else {}
        assertion = JWTBearerGrant.sign(
            key,
            issuer=options["issuer"],
            audience=options.get("audience", options["token_url"]),
            subject=options.get("subject"),
            issued_at=int(time.time()) - BACKDATED_SECONDS,
            expires_in=ASSERTION_SECONDS,
            claims=scope,
            header=private_keys.header_for(key, options.get("key_id")),
        )
        form = urlencode({"grant_type": GRANT, "assertion": assertion, **scope})
        status, text = tokens.post(credential, options["token_url"], tokens.FORM, form)
        reply = tokens.json_object(text)
        if status != 200 or "access_token" not in reply:
            advice = "Check the issuer, the subject, the key and this host's clock."
            raise tokens.oauth_failure(status, reply, grant_advice=advice)
        lifetime = tokens.seconds(reply.get("expires_in")) or tokens.ASSUMED_LIFETIME_SECONDS
        return tokens.Token(lifetime, {"access_token": tokens.sendable(reply["access_token"])})
