"""HANDOVER"""

from train.data.remote import server_command  # noqa: F401
