UPDATE sluicegate.store SET oldest_code = 3;

-- These let schedules and rates go on after the clock has gone back.
ALTER TABLE sluicegate.schedules ADD begins_at bigint NOT NULL DEFAULT 0;
ALTER TABLE sluicegate.schedules ADD ran text NOT NULL DEFAULT '[]';
UPDATE sluicegate.schedules SET ran = '[[0,' || settled_at || ']]';
CREATE INDEX schedules_by_settled_time ON sluicegate.schedules (settled_at)
    WHERE NOT is_paused AND origin <> 'undeclared';
ALTER TABLE sluicegate.starts ADD counted_at bigint NOT NULL DEFAULT 0;
CREATE INDEX starts_by_time ON sluicegate.starts (counted_at);

-- Format 2 stored its default `catch_up` as 60 seconds. A declared schedule gets its own from code.
UPDATE sluicegate.schedules SET catch_up = 1000000000000000000, version = version || '.3'
WHERE origin = 'set' AND catch_up = 60000000;
