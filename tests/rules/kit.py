"""The plainest app, for tests of one chain."""


def ticking(world, schedule, ran, **options):
    """An app with one chain, which appends the time of each pass to `ran`."""
    app = world.app()
    app.tick = app.actor(lambda: ran.append(world.seconds), actor_name="tick", recurring=schedule, **options)
    return app
