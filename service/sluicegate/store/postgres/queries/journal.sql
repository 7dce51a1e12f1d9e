-- The records that have changed. There is always a row, which has the latest change.
CREATE FUNCTION rules.journal(task bigint, after bigint) RETURNS TABLE (
    changes bigint,
    name text, number integer, type text, change bigint, place bigint, started_at bigint,
    deadline bigint, ended_at bigint, has_failed boolean, is_void boolean, total integer,
    spawned integer, unfinished integer, fails_fast boolean, first_child bigint, first_failure text,
    value text, digest text, version text, is_given_up boolean, tries integer, request text,
    sent_at bigint
) LANGUAGE plpgsql STABLE {PLANNER} AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY SELECT head.changes,
        name, records.number, type, change, place, started_at, deadline, ended_at, has_failed,
        is_void, total, spawned, unfinished, fails_fast, first_child,
        (SELECT id::text COLLATE "default" FROM sluicegate.tasks WHERE seq = first_failure), value,
        digest, {RECORD_VERSION}, is_given_up, tries,
        (SELECT CASE WHEN reply IS NULL THEN 'open' ELSE 'answered' END FROM sluicegate.signals
            WHERE number = signal AND request IS NOT NULL),
        (SELECT sent_at FROM sluicegate.signals WHERE number = signal)
    FROM (
        SELECT (SELECT changes FROM sluicegate.journals WHERE seq = task),
            (SELECT new_input_at FROM sluicegate.journals WHERE seq = task)
        OFFSET 0
    ) AS head LEFT JOIN (
        SELECT * FROM sluicegate.records WHERE seq = task AND change > after AND change > 0
        ORDER BY change
    ) AS records ON true;
END $$;
