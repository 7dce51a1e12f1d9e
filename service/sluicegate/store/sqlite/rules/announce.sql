-- Keeps a copy of a task that has just ended, for the `done` hooks.
CREATE TEMP VIEW add_announcement (seq) AS SELECT NULL;

CREATE TEMP TRIGGER add_announcement INSTEAD OF INSERT ON add_announcement BEGIN
    INSERT INTO announcements (kind, size, snapshot)
    SELECT kind, size, json_array({SNAPSHOT_FIELDS}) FROM snapshots WHERE seq = new.seq;
END;

CREATE TEMP TRIGGER announce INSTEAD OF INSERT ON announce_command BEGIN
    DELETE FROM announcements WHERE number IN (SELECT value FROM json_each(new.body, '$.seen'));

    -- If this node still has announcements, the answer that gave them was lost, so it gets the same
    -- ones again.
    UPDATE announcements SET node = new.node WHERE number IN (
        SELECT number FROM (
            SELECT number, sum(size) OVER (ORDER BY number) - size AS bytes_before FROM (
                SELECT number, size FROM announcements
                WHERE node IS NULL AND kind IN (
                    SELECT value FROM nodes, json_each(declared) WHERE nodes.id = new.node
                ) AND NOT EXISTS (SELECT 1 FROM announcements WHERE node = new.node)
                ORDER BY number LIMIT json_extract(new.body, '$.limit')
            )
        ) WHERE bytes_before < {BYTE_BUDGET}
    );

    INSERT INTO results
    SELECT '[' || coalesce(group_concat('[' || number || ',' || snapshot || ']'), '') || ']'
    FROM (SELECT number, snapshot FROM announcements WHERE node = new.node ORDER BY number);
END;
