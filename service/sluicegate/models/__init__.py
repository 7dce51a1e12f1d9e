"""The records that callers see, and the options that they give. Nothing here does I/O."""
