"""The core library, which depends on neither HTTP nor Celery."""

__version__ = "0.1.0"

NOTICE = "For research use only. This is not a diagnosis, and not a medical device."
