"""Adapters for training frameworks. Importing this package alone changes nothing."""
