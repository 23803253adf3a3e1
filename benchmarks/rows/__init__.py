"""The rows of the table, in order. Each takes a `Plan` and yields `Figure`s."""

from benchmarks.rows import capacity, lateness, messages, recovery, scale, variants

ROWS = {
    "lateness": lateness.when_idle,
    "backlog": lateness.behind_a_backlog,
    "capacity": capacity.on_redis,
    "crossing": capacity.across_the_broker,
    "postgres": capacity.on_postgres,
    "recovery": recovery.after_a_kill,
    "scale": scale.many_hourly_chains,
    "overhead": messages.overhead,
    "singleton": messages.singleton_queue,
    "cli": scale.commands_on_few_chains,
    "variants": variants.other_workloads,
    "cost": variants.backend_cost,
}
