// Node's HTTP/2 server, on loopback. Prints its port, and appends each request's head to $HEADS.
const crypto = require("node:crypto");
const fs = require("node:fs");
const http2 = require("node:http2");
const zlib = require("node:zlib");

const MIB = 1 << 20;
const routes = {
  echo: (request, response) => {
    response.setHeader("x-echo", request.headers.authorization);
    response.addTrailers({ "x-last": request.headers.authorization });
    response.end(`<${request.headers.authorization}>`);
  },
  zipped: (request, response) => {
    const body = zlib.gzipSync(`<${request.headers.authorization}>`);
    response.writeHead(200, { "content-encoding": "gzip", "content-length": body.length }).end(body);
  },
  brotli: (request, response) => {
    response.writeHead(200, { "content-encoding": "br" }).end(zlib.brotliCompressSync(request.headers.authorization));
  },
  digest: (request, response) => {
    const hash = crypto.createHash("sha256");
    request.on("data", (data) => hash.update(data)).on("end", () => response.end(hash.digest("hex")));
  },
  zeros: (request, response, count) => {
    response.writeHead(200, { "content-length": count * MIB });
    const next = (left) => (left ? response.write(Buffer.alloc(MIB), () => next(left - 1)) : response.end());
    next(Number(count));
  },
  cut: (request, response) => response.write("half\n", () => request.stream.destroy(new Error("cut"))),
  wait: () => {},
};

const server = http2.createSecureServer({ key: process.env.PEM, cert: process.env.PEM, allowHTTP1: true }, (request, response) => {
  const [, name, argument] = request.url.split("/");
  fs.appendFileSync(process.env.HEADS, `${JSON.stringify(request.headers)}\n`);
  (routes[name] ?? (() => response.end("ok")))(request, response, argument);
});
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
