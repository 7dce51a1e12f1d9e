UPDATE store SET oldest_code = 3;

-- These let schedules and rates go on after the clock has gone back.
ALTER TABLE schedules ADD begins_at INTEGER NOT NULL DEFAULT 0;
ALTER TABLE schedules ADD ran TEXT NOT NULL DEFAULT '[]';
UPDATE schedules SET ran = '[[0,' || settled_at || ']]';
CREATE INDEX schedules_by_settled_time ON schedules (settled_at)
    WHERE NOT is_paused AND origin <> 'undeclared';
ALTER TABLE starts ADD counted_at INTEGER NOT NULL DEFAULT 0;
CREATE INDEX starts_by_time ON starts (counted_at);

-- Format 2 stored its default `catch_up` as 60 seconds. A declared schedule gets its own from code.
UPDATE schedules SET catch_up = 1000000000000000000, version = version || '.3'
WHERE origin = 'set' AND catch_up = 60000000;
