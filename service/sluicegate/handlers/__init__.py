"""Declaring work: signatures, codecs, the catalog and schedules."""
