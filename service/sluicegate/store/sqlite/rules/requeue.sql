-- Queues the ended tasks in `requeued` again. A task's records stand, unless its undos have taken
-- their work back.
CREATE TEMP TABLE requeued (seq INTEGER PRIMARY KEY, id, due, timed_at);
CREATE TEMP VIEW requeue_ended (now) AS SELECT NULL;

CREATE TEMP TRIGGER requeue_ended INSTEAD OF INSERT ON requeue_ended BEGIN
    INSERT INTO live (seq, kind, state, blockers, rank, key, claim, attempt, size, run_at,
        started_at, parent, has_journal, retried_at, cleanup, timed_at, group_name)
    SELECT seq, tasks.kind, iif(is_child, 'QueuedChild', 'Queued'),
        iif(key IS NULL, 0, {KEY}) | iif(due > new.now, {TIME}, 0),
        -2 * priority - is_child, key, claim, attempt, size, coalesce(due, new.now), started_at,
        parent, EXISTS (SELECT 1 FROM journals WHERE seq = tasks.seq), new.now, cleanup,
        iif(due > new.now, timed_at, NULL),
        CASE
            WHEN NOT is_child THEN group_name
            WHEN record IS NOT NULL THEN (SELECT group_name FROM live WHERE seq = tasks.parent)
        END
    FROM requeued CROSS JOIN tasks USING (seq) CROSS JOIN endings USING (seq);

    INSERT INTO move SELECT live.kind, endings.state, live.state, count(*),
        min(rank) FILTER (WHERE blockers = 0), min(seq) FILTER (WHERE blockers = 0), group_name
    FROM requeued CROSS JOIN live USING (seq) CROSS JOIN endings USING (seq)
    GROUP BY 1, 2, 3, group_name ORDER BY min(seq);

    DELETE FROM endings WHERE seq IN (SELECT seq FROM requeued);
    INSERT INTO return_unseen_signals
    SELECT seq, 0, 0 FROM requeued CROSS JOIN journals USING (seq) WHERE has_undone;
    DELETE FROM records
    WHERE seq IN (SELECT seq FROM requeued CROSS JOIN journals USING (seq) WHERE has_undone);

    INSERT INTO count_descendants
    SELECT seq, -descendants FROM requeued CROSS JOIN journals USING (seq) WHERE has_undone;
    UPDATE journals SET worst_cleanup = 0, has_undone = 0, tree_has_undone = 0
    WHERE seq IN (SELECT seq FROM requeued);

    INSERT INTO count_requeued SELECT parent, record, count(*)
    FROM requeued CROSS JOIN tasks USING (seq) WHERE parent IS NOT NULL GROUP BY 1, 2;

    INSERT INTO pass_key SELECT DISTINCT key FROM requeued CROSS JOIN live USING (seq)
    WHERE key IS NOT NULL;
    DELETE FROM requeued;
END;

-- The records after `place` are about to be forgotten, so the signals that no run has acted on go
-- back to the mailbox. Those came after the last record and, unless the task is held, the last
-- attempt that failed. One that was stopped from outside may have ended before it saw them.
CREATE TEMP VIEW return_unseen_signals (seq, place, is_held) AS SELECT NULL, NULL, NULL;
CREATE TEMP TABLE unseen_signals (number INTEGER PRIMARY KEY, value);

CREATE TEMP TRIGGER return_unseen_signals INSTEAD OF INSERT ON return_unseen_signals BEGIN
    INSERT INTO unseen_signals SELECT signal, records.value
    FROM records CROSS JOIN signals ON signals.number = signal
    WHERE records.seq = new.seq AND place > new.place AND reply IS NULL
        AND change >= (SELECT max(place) FROM records WHERE seq = new.seq)
        AND (new.is_held OR ended_at > (
            SELECT coalesce(max(ended_at), 0) FROM attempts WHERE seq = new.seq AND {HAS_FAILED}
        ));
    UPDATE signals SET is_read = 0,
        value = (SELECT value FROM unseen_signals WHERE number = signals.number)
    WHERE number IN (SELECT number FROM unseen_signals);
    UPDATE journals SET unread = unread + (SELECT count(*) FROM unseen_signals) WHERE seq = new.seq;
    DELETE FROM unseen_signals;
END;

CREATE TEMP VIEW count_requeued (seq, name, tasks) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER count_requeued INSTEAD OF INSERT ON count_requeued BEGIN
    UPDATE journals SET children = children + new.tasks WHERE seq = new.seq;
    UPDATE records SET unfinished = unfinished + new.tasks
    WHERE (seq, name, number) = (new.seq, new.name, 0);
END;

-- The ended tasks that a caller may queue again.
CREATE TEMP VIEW retryable AS
SELECT seq, id, attempt FROM tasks CROSS JOIN endings USING (seq)
WHERE +state <> 'Succeeded' AND record IS NULL
    AND NOT EXISTS (SELECT 1 FROM failed_undos WHERE ancestor = seq)
    AND (root IS NULL OR EXISTS (SELECT 1 FROM tasks AS top WHERE top.seq = tasks.root));

-- Notes a retry by hand after this attempt. Several with no attempt between them add up to one.
CREATE TEMP VIEW note_retry (seq, attempt, now, from_step, has_new_input) AS
SELECT NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER note_retry INSTEAD OF INSERT ON note_retry BEGIN
    INSERT INTO retries VALUES (new.seq, new.attempt + 1, new.now, new.from_step, new.has_new_input)
    ON CONFLICT (seq, number) DO UPDATE SET retried_at = new.now,
        from_step = coalesce(new.from_step, from_step),
        has_new_input = has_new_input OR new.has_new_input;

    DELETE FROM retries WHERE seq = new.seq AND number <= new.attempt - {KEPT_ATTEMPTS};
END;

CREATE TEMP TRIGGER requeue INSTEAD OF INSERT ON requeue_command BEGIN
    INSERT INTO requeued (seq, id) SELECT seq, id FROM retryable
    WHERE id IN (SELECT value FROM json_each(new.body, '$.ids'));

    INSERT INTO note_retry SELECT seq, attempt, new.now, NULL, 0
    FROM requeued CROSS JOIN endings USING (seq);

    INSERT INTO results SELECT json_group_array(id) FROM requeued;
    INSERT INTO requeue_ended VALUES (new.now);
END;
