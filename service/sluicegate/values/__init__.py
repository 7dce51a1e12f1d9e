"""Writes users' values as JSON, and reads them back as the types that they had."""
