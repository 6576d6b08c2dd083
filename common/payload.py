"""What stages, links and drafters hand each other beside a message."""

from typing import Any

Payload = Any
"""Activations or state: a tensor in production. Stages pass it on without looking inside."""
