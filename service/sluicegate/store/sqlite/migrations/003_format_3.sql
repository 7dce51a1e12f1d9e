UPDATE store SET oldest_code = 3;
