// BullMQ job schedulers. `node bullmq.js work` is one worker process; `node bullmq.js register` adds the chains.
const fs = require("node:fs");
const { setTimeout: sleep } = require("node:timers/promises");
const { Queue, Worker } = require("bullmq");

const load = JSON.parse(process.env.BENCHMARK_LOAD);
const { hostname, port } = new URL(load.broker_url);
const connection = { host: hostname, port: Number(port) };

// Date.now() has whole milliseconds only.
const now = () => (performance.timeOrigin + performance.now()) / 1000;

// The format of recorder.py.
function flush(stream, samples) {
  if (samples.length) {
    fs.appendFileSync(`${load.folder}/${stream}.${process.pid}`, Float64Array.from(samples.splice(0)));
  }
}

async function work() {
  const passes = [];
  const bodies = [];
  // The id of a scheduler's job ends with its scheduled time.
  const tick = async (job) => void passes.push(job.id.slice(job.id.lastIndexOf(":") + 1) / 1000, now());
  const tenant = async () => {
    const began = now();
    await sleep(500);
    bodies.push(began, now());
  };
  const run = (job) => (job.name === "tenant" ? tenant() : tick(job));
  await new Worker("ticks", run, { connection, concurrency: 8 }).waitUntilReady();
  flush("boots", [0, now()]);
  setInterval(() => {
    flush("passes", passes);
    flush("bodies", bodies);
  }, 200);
}

async function register() {
  const queue = new Queue("ticks", { connection });
  const every = load.period * 1000;
  const template = { opts: { removeOnComplete: true } };
  const add = (_, index) => {
    const offset = 1 + Math.floor(Math.random() * (every - 1));
    return queue.upsertJobScheduler(`chain-${index}`, load.cron ? { pattern: load.cron } : { every, offset }, template);
  };
  await Promise.all(Array.from({ length: load.chains }, add));
  const due = new Date(load.tenants_due * 1000);
  const hourly = { pattern: `${due.getUTCSeconds()} ${due.getUTCMinutes()} * * * *`, tz: "UTC" };
  const addTenant = (_, index) => queue.upsertJobScheduler(`tenant-${index}`, hourly, { ...template, name: "tenant" });
  await Promise.all(Array.from({ length: load.tenants }, addTenant));
  await queue.close();
}

({ work, register })[process.argv[2]]();
