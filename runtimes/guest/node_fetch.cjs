// Makes Node's fetch use the sandbox's proxy. Releases that know NODE_USE_ENV_PROXY do that themselves.
"use strict";

const plainFetch = globalThis.fetch;
const DISPATCHER = Symbol.for("undici.globalDispatcher.1");

function connect({ hostname, protocol, port, servername }, done) {
  const net = require("node:net");
  const secure = protocol === "https:";
  const host = hostname.replace(/^\[|\]$/g, "");
  const where = { host, port: Number(port) || (secure ? 443 : 80) };

  const finish = (socket) => {
    socket.setNoDelay(true);
    if (!secure) return done(null, socket);
    const name = servername || (net.isIP(host) ? undefined : host);
    const secured = require("node:tls").connect({ socket, host, servername: name, ALPNProtocols: ["http/1.1"] });
    secured.once("error", done).once("secureConnect", () => done(null, secured.off("error", done)));
  };

  if (!process.env.https_proxy || (process.env.no_proxy || "").split(",").includes(host)) {
    const socket = net.connect(where);
    socket.once("error", done).once("connect", () => finish(socket.off("error", done)));
    return;
  }
  const path = `${hostname}:${where.port}`;
  require("node:http")
    .request(process.env.https_proxy, { method: "CONNECT", path, headers: { host: path }, agent: false })
    .once("error", done)
    .once("connect", (reply, socket) => {
      if (reply.statusCode === 200) return finish(socket);
      socket.destroy();
      done(new Error(`${reply.statusCode} ${reply.statusMessage}`));
    })
    .end();
}

// Only on first use: loading the HTTP client would slow the start of every Node program.
if (plainFetch && !process.allowedNodeEnvironmentFlags.has("--use-env-proxy")) {
  let prepared = false;
  globalThis.fetch = function fetch(input, options) {
    if (!prepared && !globalThis[DISPATCHER]?.constructor.name.includes("Proxy")) {
      new Headers(); // Node makes its dispatcher when any of fetch's classes is first used.
      globalThis[DISPATCHER] = new globalThis[DISPATCHER].constructor({ connect });
    }
    prepared = true;
    return plainFetch(input, options);
  };
}
