"""Reads keys from the containers in which users hold them."""
