// An independent OpenID Connect provider on loopback. It reads its certificate and prints its issuer.
// Tests steer it with POST /control.
import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:https";
import { json, text } from "node:stream/consumers";
import Provider from "oidc-provider";

const pem = await text(process.stdin);
const server = createServer({ key: pem, cert: pem });
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
// Another site than the console's 127.0.0.1, so that a browser applies its rules for cross-site cookies.
const issuer = `https://localhost:${server.address().port}`;
const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });
// `accounts` has each subject's claims. Paths that start with `down` answer 503.
let state = {};

const provider = new Provider(issuer, {
  clients: [
    {
      client_id: "stockade",
      client_secret: "the client's secret",
      grant_types: ["authorization_code", "refresh_token"],
      redirect_uris: [process.argv[2]],
    },
  ],
  claims: { profile: ["preferred_username"], email: ["email", "email_verified"], groups: ["groups", "hasgroups"] },
  cookies: { keys: ["for tests"] },
  features: { devInteractions: { enabled: false } },
  jwks: { keys: [key] },
  pkce: { required: () => true },
  rotateRefreshToken: true,
  issueRefreshToken: (_context, _client, code) => !state.no_refresh && code.scopes.has("offline_access"),
  findAccount: (_context, sub) => state.accounts[sub] && { accountId: sub, claims: () => ({ sub, ...state.accounts[sub] }) },
  renderError: (context, error) => (context.body = error),
});
const protocol = provider.callback();

async function interact(request, response) {
  const { prompt, params, session } = await provider.interactionDetails(request, response);
  if (prompt.name === "consent") {
    const grant = new provider.Grant({ accountId: session.accountId, clientId: params.client_id });
    grant.addOIDCScope(params.scope);
    return provider.interactionFinished(request, response, { consent: { grantId: await grant.save() } });
  }
  if (request.method === "GET") {
    response.setHeader("Content-Type", "text/html");
    return response.end('<form method="post"><input name="who" aria-label="Who"><button>Go</button></form>');
  }
  const accountId = new URLSearchParams(await text(request)).get("who");
  const result = state.accounts[accountId] ? { login: { accountId } } : { error: "access_denied" };
  return provider.interactionFinished(request, response, result);
}

server.on("request", async (request, response) => {
  if (request.url === "/control") {
    state = await json(request);
    response.end();
  } else if (state.down && request.url.startsWith(state.down)) {
    response.writeHead(503).end();
  } else if (request.url.startsWith("/interaction/")) {
    await interact(request, response);
  } else {
    protocol(request, response);
  }
});
console.log(issuer);
