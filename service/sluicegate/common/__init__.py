"""Small parts that every layer uses. Private, like every module outside the public API."""
