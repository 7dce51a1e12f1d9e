-- Keeps a copy of each task that has just ended, if its kind has a `done` hook.
CREATE FUNCTION rules.add_announcements(seqs bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    lowered text;
BEGIN
    IF EXISTS (SELECT FROM sluicegate.kinds WHERE has_done_hook) THEN
        WITH added AS (
            INSERT INTO sluicegate.announcements (kind, size, snapshot)
            SELECT kind, size, json_build_array({SNAPSHOT_FIELDS}) FROM rules.snapshots AS task
            WHERE seq = ANY (seqs)
                AND (SELECT has_done_hook FROM sluicegate.kinds WHERE kind = task.kind)
            ORDER BY seq RETURNING number
        )
        SELECT sluicegate.lower_mark('announcements', min(number)) INTO lowered FROM added;
    END IF;
END $$;

CREATE FUNCTION rules.announce(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    own_kinds text[] := (SELECT declared FROM sluicegate.nodes WHERE id = me);
BEGIN
    DELETE FROM sluicegate.announcements
    WHERE number = ANY (array(SELECT jsonb_array_elements(body -> 'seen')::bigint));

    -- If this node still has announcements, the answer that gave them was lost, so it gets the same
    -- ones again.
    IF NOT EXISTS (SELECT FROM rules.announcements_by_node WHERE node = me) THEN
        UPDATE sluicegate.announcements SET node = me WHERE number = ANY (array(
            SELECT number FROM (
                SELECT number, sum(size) OVER (ORDER BY number) - size AS bytes_before FROM (
                    SELECT number, size FROM rules.announcements_by_node
                    WHERE node IS NULL AND kind = ANY (own_kinds)
                    ORDER BY node, number + 0 LIMIT (body -> 'limit')::integer
                ) AS oldest
            ) AS summed WHERE bytes_before < {BYTE_BUDGET}
        ));
    END IF;

    RETURN (
        SELECT concat(
            '[', string_agg(concat('[', number, ',', snapshot, ']'), ',' ORDER BY number), ']'
        )
        FROM rules.announcements_by_node WHERE node = me
    );
END $$;
