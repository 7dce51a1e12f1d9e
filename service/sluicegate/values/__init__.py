"""Writes users' values as JSON, and reads them back as the types that they had.

An input is data that has yet to become its declared type, so it is validated: see `codec.py`.
A result is an object already, and must come back unchanged: see `results.py`.
"""
