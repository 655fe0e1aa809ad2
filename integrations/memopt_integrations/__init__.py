"""Integrations with training frameworks. Importing this package alone changes no other program."""
