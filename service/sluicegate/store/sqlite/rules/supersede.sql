CREATE TEMP VIEW unstarted AS
SELECT seq, kind, key FROM live INDEXED BY live_by_key_and_kind
WHERE key IS NOT NULL AND state = 'Queued' AND attempt = 0;

-- Ends the tasks in `reviewed`.
CREATE TEMP VIEW end_superseded (successor, now) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER end_superseded INSTEAD OF INSERT ON end_superseded BEGIN
    INSERT INTO end_unstarted VALUES (new.now, 'Cancelled', json_object(
        'type', 'Superseded', 'message', '{SUPERSEDED_BY}' || new.successor
    ) || '');
END;

CREATE TEMP TABLE backlogs_left (after);
CREATE TEMP VIEW supersede_backlog (id, after, most, now) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER supersede_backlog INSTEAD OF INSERT ON supersede_backlog BEGIN
    INSERT INTO reviewed (seq) SELECT earlier.seq
    FROM tasks CROSS JOIN unstarted AS earlier USING (kind, key)
    WHERE id = new.id AND earlier.seq > new.after AND earlier.seq < tasks.seq
    ORDER BY earlier.seq LIMIT new.most;

    INSERT INTO backlogs_left SELECT iif(count(*) = new.most, max(seq), NULL) FROM reviewed;
    INSERT INTO end_superseded VALUES (new.id, new.now);
END;

CREATE TEMP TRIGGER supersede INSTEAD OF INSERT ON supersede_command BEGIN
    INSERT INTO supersede_backlog SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'),
        json_extract(new.body, '$.limit'), new.now
    FROM json_each(new.body, '$.backlogs');

    INSERT INTO results SELECT json_group_array(after) FROM backlogs_left;
    DELETE FROM backlogs_left;
END;
