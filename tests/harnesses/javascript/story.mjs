// What E2B's JavaScript SDK must be able to do, with only its variables set.
import assert from "node:assert/strict";
import { CommandExitError, FileType, NotFoundError, Sandbox } from "e2b";

async function commands({ commands }) {
  const done = await commands.run("echo $A $PWD; echo ü >&2");
  assert.deepEqual([done.stdout, done.stderr], ["a /home/user\n", "ü\n"]);
  await assert.rejects(commands.run("exit 3"), (error) => error instanceof CommandExitError && error.exitCode === 3);
  const sleeper = await commands.run("sleep 600", { background: true });
  assert.deepEqual((await commands.list()).map(({ pid }) => pid), [sleeper.pid]);
  assert.equal(await sleeper.kill(), true);
  await assert.rejects(sleeper.wait(), CommandExitError);
}

async function files({ files, commands }) {
  const bytes = Uint8Array.from({ length: 300_000 }, (_, index) => index);
  const odd = 'notes/"ü" b';
  assert.equal((await files.write("notes/a", "text")).path, "/home/user/notes/a");
  await files.write([{ path: odd, data: bytes.buffer }, { path: "notes/empty", data: "" }]);
  await files.write("notes/streamed", new Blob([bytes]).stream(), { gzip: true });
  for (const path of [odd, "notes/streamed"]) {
    assert.deepEqual(await files.read(path, { format: "bytes" }), bytes);
  }
  assert.equal(await files.read("notes/empty"), "");
  await assert.rejects(files.read("absent"), NotFoundError);
  assert.deepEqual([await files.makeDir("new"), await files.makeDir("new")], [true, false]);

  await files.rename("notes", "/workspace/notes");
  const names = (await files.list("/workspace/notes")).map(({ name }) => name);
  assert.deepEqual(names, ['"ü" b', "a", "empty", "streamed"]);
  await commands.run("ln -s ../../workspace/notes/a link");
  const link = await files.getInfo("link");
  assert.deepEqual([link.type, link.symlinkTarget], [FileType.SYMLINK, "/workspace/notes/a"]);
  await files.remove("link");
  assert.deepEqual([await files.exists("link"), await files.exists("notes")], [false, false]);
}

async function watch({ files }) {
  const { promise, resolve, reject } = Promise.withResolvers();
  const events = [];
  const onEvent = ({ type, name }) => events.push(`${type} ${name}`) && type === "write" && resolve();
  const handle = await files.watchDir("new", onEvent, { onExit: reject });
  await files.write("new/a", "a");
  await promise;
  await handle.stop();
  assert.deepEqual(events, ["create a", "chmod a", "write a"]);
}

async function pty({ pty }) {
  const seen = [];
  const terminal = await pty.create({ cols: 80, rows: 24, onData: (data) => seen.push(data) });
  await pty.resize(terminal.pid, { cols: 100, rows: 30 });
  await pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(Buffer.concat(seen).toString(), /30 100\r\n/);
}

async function signedUrls(sandbox) {
  const body = new FormData();
  body.append("file", new Blob(["signed"]), "folder/a b");
  assert.equal((await fetch(await sandbox.uploadUrl(), { method: "POST", body })).status, 200);
  const download = async (seconds) => fetch(await sandbox.downloadUrl("folder/a b", { useSignatureExpiration: seconds }));
  assert.equal(await (await download(600)).text(), "signed");
  assert.equal((await download(-5)).status, 401);
}

async function lifecycle(sandbox) {
  const { pid } = await sandbox.commands.run("read line; echo still $line", { background: true, stdin: true });
  await sandbox.pause();
  assert.equal(await sandbox.isRunning(), false);
  const listed = await Sandbox.list({ query: { metadata: { "a name": "x/1" }, state: ["paused"] } }).nextItems();
  assert.deepEqual(listed.map(({ sandboxId }) => sandboxId), [sandbox.sandboxId]);

  const again = await Sandbox.connect(sandbox.sandboxId);
  const waiting = await again.commands.connect(pid);
  await again.commands.sendStdin(pid, "here\n");
  assert.equal((await waiting.wait()).stdout, "still here\n");
  assert.deepEqual([await Sandbox.kill(again.sandboxId), await again.isRunning()], [true, false]);
  await assert.rejects(again.getInfo(), NotFoundError);
}

const sandbox = await Sandbox.create({ envs: { A: "a" }, metadata: { "a name": "x/1" } });
for (const part of [commands, files, watch, pty, signedUrls, lifecycle]) {
  await part(sandbox);
}
console.log("done");
