-- Adds one child, or one undo if it has no `record`. The caller counts it in the parent's journal.
CREATE TEMP VIEW add_child (
    parent, now, record, id, kind, input, is_named, meta, note, priority, run_at
) AS SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER add_child INSTEAD OF INSERT ON add_child BEGIN
    INSERT INTO tasks (id, kind, priority, accepted_at, parent, root, level, record, is_named, meta,
        note, input, group_name)
    SELECT new.id, new.kind, coalesce(new.priority, priority), new.now, seq, coalesce(root, seq),
        level + 1, new.record, new.is_named, new.meta, new.note, new.input, group_name
    FROM tasks WHERE seq = new.parent;

    INSERT INTO live (seq, kind, state, blockers, rank, size, run_at, parent, group_name)
    SELECT seq, kind, 'QueuedChild', iif(new.run_at > new.now, {TIME}, 0), -2 * priority - 1,
        length(CAST(new.input AS BLOB)) + coalesce(length(CAST(new.note AS BLOB)), 0), new.run_at,
        parent, (SELECT group_name FROM live WHERE seq = new.parent AND new.record IS NOT NULL)
    FROM tasks WHERE seq = last_insert_rowid();

    INSERT INTO move
    SELECT kind, NULL, state, 1, iif(blockers, NULL, rank), iif(blockers, NULL, seq), group_name
    FROM live WHERE seq = last_insert_rowid();
END;

CREATE TEMP VIEW add_children (now, seq, name, total, tasks, inherits_priority, given) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER add_children INSTEAD OF INSERT ON add_children BEGIN
    INSERT INTO note_change VALUES (new.seq, 0);

    INSERT INTO forget_crashes SELECT new.seq WHERE coalesce((
        SELECT (is_void AND requeued_to IS NULL)
            OR (spawned = json_extract(new.given, '$.first') AND new.tasks <> '[]')
        FROM records WHERE (seq, name, number) = (new.seq, new.name, 0)
    ), true);

    INSERT INTO count_descendants VALUES (new.seq, new.total - coalesce(
        (SELECT total FROM records WHERE (seq, name, number) = (new.seq, new.name, 0)), 0
    ));

    INSERT OR IGNORE INTO records (seq, name, number, type, place, change, started_at, total,
        spawned, unfinished, fails_fast)
    SELECT seq, new.name, 0, json_extract(new.given, '$.type'), changes, changes, new.now,
        new.total, 0, 0, json_extract(new.given, '$.fails_fast')
    FROM journals WHERE seq = new.seq;

    INSERT INTO drop_children SELECT new.now, new.seq, new.name, new.given
    WHERE json_array_length(new.given, '$.dropped') > 0;

    INSERT INTO reopen SELECT new.now, seq, name, requeued_to, fails_fast, (
        SELECT min(child.seq) FROM failed_undos AS own
            CROSS JOIN failed_undos AS below ON below.undo = own.undo
            CROSS JOIN tasks AS child ON child.seq = below.ancestor
            CROSS JOIN endings ON endings.seq = child.seq
        WHERE own.ancestor = new.seq AND child.parent = new.seq AND record = new.name
            AND child.seq >= first_child AND NOT is_dropped AND state <> 'Succeeded'
    ), new.given FROM records
    WHERE (seq, name, number) = (new.seq, new.name, 0) AND is_void;

    UPDATE records SET change = (SELECT changes FROM journals WHERE seq = new.seq),
        ended_at = iif(new.total > total, NULL, ended_at), total = new.total,
        digest = json_extract(new.given, '$.digest'), version = json_extract(new.given, '$.version')
    WHERE (seq, name, number) = (new.seq, new.name, 0);

    -- Children that were stored by a commit whose answer was lost are not stored again.
    INSERT INTO add_tasks SELECT new.now, seq, name, new.tasks, new.inherits_priority FROM records
    WHERE (seq, name, number) = (new.seq, new.name, 0)
        AND spawned = json_extract(new.given, '$.first') AND new.tasks <> '[]';

    INSERT INTO complete SELECT seq, name, number, new.now FROM records
    WHERE (seq, name, number) = (new.seq, new.name, 0) AND ended_at IS NULL
        AND {CHILDREN_ARE_DONE};
END;

CREATE TEMP VIEW drop_children (now, seq, name, given) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER drop_children INSTEAD OF INSERT ON drop_children BEGIN
    UPDATE records SET has_dropped = 1 WHERE (seq, name, number) = (new.seq, new.name, 0);
    UPDATE tasks SET is_dropped = 1
    WHERE id IN (SELECT value FROM json_each(new.given, '$.dropped'));

    INSERT INTO targets SELECT seq FROM tasks CROSS JOIN live USING (seq)
    WHERE id IN (SELECT value FROM json_each(new.given, '$.dropped'));
    INSERT INTO cancel_targets VALUES (new.now);
END;

-- Gives the tasks in `requeued` another input. Their records were made for the old one, so they
-- start afresh, as tasks do whose work has been undone.
CREATE TEMP VIEW replace_input (input, is_named) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER replace_input INSTEAD OF INSERT ON replace_input BEGIN
    UPDATE endings SET size = size + length(CAST(new.input AS BLOB))
        - (SELECT length(CAST(input || coalesce(first_input, '') AS BLOB))
            FROM tasks WHERE seq = endings.seq)
    WHERE seq IN (SELECT seq FROM requeued);
    UPDATE tasks SET input = new.input, is_named = new.is_named, first_input = NULL,
        first_is_named = NULL
    WHERE seq IN (SELECT seq FROM requeued);
    UPDATE journals SET has_undone = 1 WHERE seq IN (SELECT seq FROM requeued);
END;

-- Queues some children of a void record again. Only the first part forgets the old failures, and a
-- part that is sent twice queues nothing the second time. A child whose undo has failed would do
-- its work twice, so its failure stands. `stuck` is the first such child.
CREATE TEMP VIEW reopen (now, seq, name, requeued_to, fails_fast, stuck, given) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER reopen INSTEAD OF INSERT ON reopen BEGIN
    DELETE FROM cancels WHERE (parent, record) = (new.seq, new.name);

    INSERT INTO requeued (seq, timed_at, due)
    SELECT seq, (SELECT iif(json_extract(new.given, '$.run_at') IS NULL, new.now, NULL)), (SELECT max(
        new.now + json_extract(new.given, '$.delay'),
        coalesce(json_extract(new.given, '$.run_at'), 0)
    )) FROM tasks CROSS JOIN endings USING (seq)
    WHERE id IN (SELECT value FROM json_each(new.given, '$.again')) AND +state <> 'Succeeded'
        AND +seq > coalesce(new.requeued_to, 0) AND NOT (new.fails_fast AND new.stuck IS NOT NULL)
        AND NOT EXISTS (SELECT 1 FROM failed_undos WHERE ancestor = seq);

    INSERT INTO replace_input SELECT json_extract(new.given, '$.draft.input'),
        json_extract(new.given, '$.draft.is_named') IS 1
    WHERE json_type(new.given, '$.draft') = 'object';
    INSERT INTO requeue_ended VALUES (new.now);

    UPDATE records SET ended_at = NULL, is_void = json_extract(new.given, '$.is_void'),
        has_failed = (has_failed AND requeued_to IS NOT NULL) OR new.stuck IS NOT NULL,
        first_failure = coalesce(iif(requeued_to IS NULL, NULL, first_failure), new.stuck),
        requeued_to = max(coalesce(requeued_to, 0), coalesce(
            (SELECT seq FROM tasks WHERE id = json_extract(new.given, '$.again[#-1]')), 0
        ))
    WHERE (seq, name, number) = (new.seq, new.name, 0);
END;

CREATE TEMP VIEW add_tasks (now, seq, name, tasks, inherits_priority) AS
SELECT NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER add_tasks INSTEAD OF INSERT ON add_tasks BEGIN
    INSERT INTO add_child SELECT new.seq, new.now, new.name, json_extract(value, '$.id'),
        json_extract(value, '$.draft.kind'), json_extract(value, '$.draft.input'),
        json_extract(value, '$.draft.is_named') IS 1, json_extract(value, '$.meta'),
        json_extract(value, '$.note'),
        coalesce(json_extract(value, '$.priority'), iif(new.inherits_priority, NULL, 0)),
        max(
            new.now + coalesce(json_extract(value, '$.delay'), 0),
            coalesce(json_extract(value, '$.run_at'), 0)
        )
    FROM (SELECT value FROM json_each(new.tasks) LIMIT -1 OFFSET 0);

    UPDATE live SET timed_at = new.now  -- The children of one record share their delay.
    WHERE json_extract(new.tasks, '$[0].delay') > 0
        AND json_extract(new.tasks, '$[0].run_at') IS NULL
        AND seq > (SELECT max(seq) FROM tasks) - json_array_length(new.tasks);

    UPDATE journals SET children = children + json_array_length(new.tasks) WHERE seq = new.seq;

    UPDATE records SET spawned = spawned + json_array_length(new.tasks),
        unfinished = unfinished + json_array_length(new.tasks),
        first_child = coalesce(
            first_child, (SELECT max(seq) FROM tasks) - json_array_length(new.tasks) + 1
        ),
        last_child = (SELECT max(seq) FROM tasks),
        value = iif(type = 'spawn', json_extract(new.tasks, '$[0].id'), NULL)
    WHERE (seq, name, number) = (new.seq, new.name, 0);
END;

CREATE TEMP TABLE spawn_verdicts (verdict);
CREATE TEMP VIEW try_to_spawn (now, seq, name, total, given) AS SELECT NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER try_to_spawn INSTEAD OF INSERT ON try_to_spawn BEGIN
    INSERT INTO spawn_verdicts SELECT coalesce((
        SELECT CASE
            WHEN has_failed AND fails_fast AND NOT (is_void AND requeued_to IS NULL) THEN 'stopped'
            WHEN new.total <= coalesce(total, 0) THEN 'ok'
            WHEN level >= {LEVELS_IN_A_TREE} THEN 'too_deep'
            WHEN new.total - coalesce(total, 0) + coalesce((
                SELECT descendants FROM journals WHERE seq = coalesce(root, new.seq)
            ), 0) >= {TASKS_IN_A_TREE} THEN 'too_many'
            ELSE 'ok'
        END
        FROM live CROSS JOIN tasks USING (seq)
            LEFT JOIN records ON (records.seq, name, number) = (new.seq, new.name, 0)
        WHERE live.seq = new.seq AND claim = json_extract(new.given, '$.claim')
            AND state = 'Running'
    ), 'refused');

    UPDATE records SET is_void = 0 WHERE (seq, name, number) = (new.seq, new.name, 0)
        AND (SELECT verdict FROM spawn_verdicts ORDER BY rowid DESC) = 'stopped';

    INSERT INTO add_children SELECT new.now, new.seq, new.name, new.total,
        json_extract(new.given, '$.tasks'), json_extract(new.given, '$.inherits_priority'),
        new.given
    WHERE (SELECT verdict FROM spawn_verdicts ORDER BY rowid DESC) = 'ok';
END;

CREATE TEMP TRIGGER spawn INSTEAD OF INSERT ON spawn_command BEGIN
    INSERT INTO try_to_spawn SELECT new.now, json_extract(value, '$.seq'),
        json_extract(value, '$.name'), json_extract(value, '$.total'), value
    FROM json_each(new.body, '$.groups');

    INSERT INTO results SELECT json_group_array(verdict) FROM spawn_verdicts;
    DELETE FROM spawn_verdicts;
END;
