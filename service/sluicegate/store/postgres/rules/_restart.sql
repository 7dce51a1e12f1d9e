-- Starts a task again, if it has no child left. `park` calls this, and then makes the task ready.
CREATE FUNCTION rules.restart_task(task bigint, given jsonb) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    its record;
    unseen jsonb;
    oldest_kept integer;
BEGIN
    IF (SELECT children FROM sluicegate.journals WHERE seq = task) > 0 THEN
        RETURN;
    END IF;
    PERFORM rules.note_change(task, 0), rules.forget_crashes(task);
    PERFORM rules.set_input(task, given ->> 'input', (given -> 'is_named')::boolean);
    UPDATE sluicegate.tasks SET restarts = restarts + 1 WHERE seq = task
    RETURNING restarts INTO its;
    UPDATE sluicegate.live SET failures = 0 WHERE seq = task AND failures > 0;

    -- A signal that the handler never saw goes back to the mailbox.
    FOR unseen IN SELECT jsonb_array_elements(given -> 'unseen') LOOP
        UPDATE sluicegate.signals SET is_read = false, value = taken.value
        FROM sluicegate.records AS taken
        WHERE (taken.seq, taken.name, taken.number) = (task, unseen ->> 0, (unseen -> 1)::integer)
            AND signals.number = ANY (ARRAY[taken.signal]) AND reply IS NULL;
    END LOOP;

    -- Signals that were taken are kept for a time, so that a resend is recognised. They are deleted
    -- one restart's worth at a time, as the store knows only which restart dropped each.
    UPDATE sluicegate.signals SET dropped_by = its.restarts
    WHERE seq = task AND is_read AND dropped_by IS NULL;
    SELECT dropped_by INTO oldest_kept FROM sluicegate.signals WHERE seq = task AND is_read
    ORDER BY dropped_by DESC LIMIT 1 OFFSET {KEPT_SIGNALS} - 1;
    DELETE FROM sluicegate.signals WHERE seq = task AND dropped_by < oldest_kept;

    PERFORM rules.count_descendants(seq, -descendants) FROM sluicegate.journals WHERE seq = task;
    DELETE FROM sluicegate.records WHERE seq = task;
    IF rules.clear_undos(ARRAY[task], {LAST_SEQ}) > 0 THEN  -- Prunes delete those that are left.
        UPDATE sluicegate.undos SET is_dropped = true
        WHERE number = (SELECT max(number) FROM sluicegate.undos WHERE owner = task);
    END IF;

    UPDATE sluicegate.journals SET worst_cleanup = 0, tree_has_undone = false,
        detached_to = (SELECT seq FROM sluicegate.tasks WHERE parent = task ORDER BY -seq LIMIT 1),
        earlier_chunks = coalesce((SELECT max(number) FROM sluicegate.chunks WHERE seq = task), 0),
        (unread, size) = (
            SELECT count(*) FILTER (WHERE NOT is_read), {ROW_BYTES} * count(*)
                + coalesce(sum(octet_length(coalesce(value, reply))), 0) + coalesce((
                    SELECT bytes FROM sluicegate.chunks WHERE seq = task
                    ORDER BY number DESC LIMIT 1
                ) - (
                    SELECT bytes FROM sluicegate.chunks WHERE seq = task ORDER BY number LIMIT 1
                ), 0)
            FROM sluicegate.signals WHERE seq = task
        )
    WHERE seq = task;
END $$;
