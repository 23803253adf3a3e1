"""The rows, in order, under the headings of docs/performance.md. Each takes a `Plan` and yields `Figure`s."""

from benchmarks.rows import capacity, dashboard, fairness, lateness, leases, messages, recovery, scale, variants

SECTIONS = {
    "Beside the peers": {
        "lateness": lateness.when_idle,
        "burst": lateness.in_a_burst,
        "capacity": capacity.on_redis,
        "postgres": capacity.on_postgres,
        "crossing": capacity.across_the_broker,
        "overhead": messages.overhead,
    },
    "Fairness": {
        "tenants": fairness.beside_slow_tenants,
        "backlog": lateness.behind_a_backlog,
        "joining": fairness.joining_processes,
        "wakeups": fairness.idle_wakeups,
    },
    "Leases": {
        "singleton": messages.singleton_queue,
        "leases": leases.throughput,
        "limit": leases.limit_kept_busy,
        "waiting": leases.beside_a_backlog,
        "keys": leases.left_behind,
    },
    "Scale, recovery and commands": {
        "recovery": recovery.after_a_kill,
        "scale": scale.a_million_chains,
        "cli": scale.commands_on_few_chains,
        "oneoffs": scale.one_offs,
        "operations": scale.commands_on_one_of_many,
    },
    "The dashboard": {
        "dashboard": dashboard.ten_tabs,
    },
    "Other workloads": {
        "variants": variants.other_workloads,
        "features": variants.optional_features,
        "backfill": variants.backfills,
        "cost": variants.backend_cost,
    },
}
ROWS = {name: row for rows in SECTIONS.values() for name, row in rows.items()}

#: What a comparison with another revision runs, unless it is given other rows.
COMPARED = [*SECTIONS["Beside the peers"], "backlog", "singleton", "recovery", "scale", "cli", "variants", "cost"]
