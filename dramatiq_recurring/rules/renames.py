"""What a chain keeps when it, or one of its steps, gets a new name."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from .records import Chain, Run, Spec


def renamed_steps(chain: Chain, spec: Spec) -> dict[str, str]:
    """The new name of each step that `spec` renames."""
    actors = {step.actor for step in chain.spec.steps}
    return {step.formerly: step.actor for step in spec.steps if step.formerly in actors and step.actor not in actors}


def rename_steps(chain: Chain, names: Mapping[str, str]) -> Chain:
    def new(step: str) -> str:
        return names.get(step, step)

    def moved(run: Run) -> Run:
        return replace(run, step=new(run.step), done=tuple(map(new, run.done)))

    orders = chain.orders
    if orders is not None and orders.backfill is not None and orders.backfill.run is not None:
        orders = replace(orders, backfill=replace(orders.backfill, run=moved(orders.backfill.run)))
    return replace(
        chain,
        spec=replace(chain.spec, steps=tuple(replace(step, actor=new(step.actor)) for step in chain.spec.steps)),
        run=chain.run and moved(chain.run),
        triggers=tuple(map(moved, chain.triggers)),
        marks={new(step): mark for step, mark in chain.marks.items()},
        orders=orders,
    )
