cat >main.js <<'END'
const { execFile, fork } = require("child_process");
const { once } = require("events");
const fs = require("fs/promises");
const net = require("net");
const { promisify } = require("util");
const { Worker } = require("worker_threads");

async function main() {
  await fs.writeFile("data", "x".repeat(1 << 20));
  const packed = await promisify(require("zlib").gzip)(await fs.readFile("data"));
  console.log(require("crypto").createHash("sha1").update(packed).digest("hex"));
  console.log((await promisify(execFile)("wc", ["-c", "data"])).stdout);

  const sum = "let s = 0; for (let i = 0; i < 3e7; i++) s += i % 7;";
  const report = "require('worker_threads').parentPort.postMessage(s)";
  console.log(await once(new Worker(sum + report, { eval: true }), "message"));

  const child = fork(__filename);
  console.log((await once(child, "message"))[0]);
  child.kill("SIGTERM");
  console.log(await once(child, "exit"));

  const server = net.createServer((peer) => peer.pipe(peer)).listen("socket");
  await once(server, "listening");
  console.log(`${await once(net.connect("socket").end("echo"), "data")}`);
  server.close();
  await require("timers/promises").setTimeout(5);
  console.log(require("os").cpus().length > 0, process.memoryUsage().rss > 0);
}

if (process.send) process.on("message", () => {}).send({ from: "child" });
else main();
END
node main.js
