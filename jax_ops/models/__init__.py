"""Whole models built on the operations, to use and to copy from."""
