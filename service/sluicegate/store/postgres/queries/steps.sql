-- A task's records, with their values as far as the byte budget goes. A task always gives a row.
CREATE FUNCTION rules.steps(task_id text) RETURNS TABLE (
    name text, number integer, type text, change bigint, place bigint, started_at bigint,
    deadline bigint, ended_at bigint, has_failed boolean, is_void boolean, total integer,
    spawned integer, unfinished integer, fails_fast boolean, first_child bigint, first_failure text,
    value text
) LANGUAGE sql STABLE {PLANNER} AS $$
    SELECT name, number, type, change, place, started_at, deadline, ended_at, has_failed, is_void,
        total, spawned, unfinished, fails_fast, first_child,
        (SELECT id FROM sluicegate.tasks AS child WHERE child.seq = first_failure),
        CASE WHEN sum(octet_length(value)) OVER (ORDER BY place) <= {BYTE_BUDGET}
            OR has_failed OR type = 'spawn' THEN value END
    FROM sluicegate.tasks LEFT JOIN sluicegate.records ON records.seq = ANY (ARRAY[tasks.seq])
    WHERE id = task_id
$$;
