"""The rows of the table, in order. Each takes a `Plan` and yields `Figure`s."""

from benchmarks.rows import capacity, dashboard, fairness, lateness, leases, messages, recovery, scale, variants

ROWS = {
    "lateness": lateness.when_idle,
    "backlog": lateness.behind_a_backlog,
    "burst": lateness.in_a_burst,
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
    "tenants": fairness.beside_slow_tenants,
    "joining": fairness.joining_processes,
    "wakeups": fairness.idle_wakeups,
    "leases": leases.throughput,
    "limit": leases.limit_kept_busy,
    "waiting": leases.beside_a_backlog,
    "keys": leases.left_behind,
    "oneoffs": scale.one_offs,
    "operations": scale.commands_on_one_of_many,
    "dashboard": dashboard.ten_tabs,
}

#: What a comparison with another revision runs, unless it is given other rows.
COMPARED = list(ROWS)[: list(ROWS).index("cost") + 1]
