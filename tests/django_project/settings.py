import os
from urllib.parse import urlsplit

SECRET_KEY = "for tests"
TIME_ZONE = "Australia/Melbourne"
INSTALLED_APPS = ["django_dramatiq", "dramatiq_recurring.django", "shop"]

_database = urlsplit(os.environ["SHOP_DATABASE"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _database.path.removeprefix("/"),
        "USER": _database.username,
        "HOST": _database.hostname,
        "PORT": _database.port,
        "OPTIONS": {"application_name": "shop"},
    }
}

DRAMATIQ_BROKER = {
    "BROKER": "dramatiq.brokers.redis.RedisBroker",
    "OPTIONS": {"url": os.environ["FLEET_BROKER"], "namespace": os.environ["FLEET_NAMESPACE"]},
    "MIDDLEWARE": [
        "dramatiq.middleware.TimeLimit",
        "dramatiq.middleware.Retries",
        "django_dramatiq.middleware.DbConnectionsMiddleware",
        "django_dramatiq.middleware.AdminMiddleware",
        "dramatiq_recurring.Recurring",
    ],
}

DRAMATIQ_RECURRING = {"BACKEND": os.environ["SHOP_DATABASE"], "FAN_OUT_LIMIT": 3}
