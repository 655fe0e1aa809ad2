"""Stores that take each dense gradient as soon as it exists, and free it."""
