-- A task's records, with their values as far as the byte budget goes. A task always gives a row.
-- Each ends with its children's counts by state, an undo's task being its one child, and
-- with whether the task's handler is over.
CREATE FUNCTION rules.steps(task_id text) RETURNS TABLE (
    name text, number integer, type text, change bigint, place bigint, started_at bigint,
    deadline bigint, ended_at bigint, has_failed boolean, is_void boolean, total integer,
    spawned integer, unfinished integer, fails_fast boolean, first_child bigint, first_failure text,
    value text, digest text, version text, is_given_up boolean, child_states text, is_over boolean
) LANGUAGE sql STABLE {PLANNER} AS $$
    SELECT name, number, type, change, place, started_at, deadline, ended_at, has_failed, is_void,
        total, spawned, unfinished, fails_fast, first_child,
        (SELECT id FROM sluicegate.tasks AS child WHERE child.seq = first_failure),
        CASE WHEN sum(octet_length(value)) OVER (ORDER BY place) <= {BYTE_BUDGET}
            OR has_failed OR type = 'spawn' THEN value END,
        digest, version, is_given_up,
        CASE
            WHEN spawned > 0 AND NOT (has_failed OR is_void OR has_dropped OR unfinished > 0)
                THEN json_build_object('Succeeded', spawned)
            WHEN type = 'undo' THEN (
                SELECT json_object_agg(state, 1) FROM (
                    SELECT {SHOWN_STATE} AS state FROM sluicegate.live WHERE seq = first_child
                    UNION ALL SELECT state FROM sluicegate.endings WHERE seq = first_child
                ) AS its_task
            )
            WHEN total IS NOT NULL THEN (
                SELECT coalesce(json_object_agg(state, children), '{}') FROM (
                    SELECT coalesce(
                        (SELECT {SHOWN_STATE} FROM sluicegate.live WHERE seq = child.seq),
                        (SELECT state FROM sluicegate.endings WHERE seq = child.seq)
                    ) AS state, count(*) AS children
                    FROM sluicegate.tasks AS child
                    WHERE child.parent = tasks.seq AND child.record = name
                        AND -child.seq BETWEEN -last_child AND -first_child
                    GROUP BY 1
                ) AS counted
            )
        END::text,
        (SELECT coalesce(verdict, 'Queued') FROM sluicegate.live WHERE seq = tasks.seq)
            IS DISTINCT FROM 'Queued'
    FROM sluicegate.tasks LEFT JOIN sluicegate.records ON records.seq = ANY (ARRAY[tasks.seq])
    WHERE id = task_id
$$;
