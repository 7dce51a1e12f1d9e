CREATE FUNCTION rules.requeue(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    ids json;
    movements rules.movement[];
    keys text[];
BEGIN
    WITH requeued AS (
        DELETE FROM sluicegate.endings USING sluicegate.tasks
        WHERE id = ANY (array(SELECT jsonb_array_elements_text(body -> 'ids')))
            AND endings.seq = ANY (ARRAY[tasks.seq]) AND state <> 'Succeeded'
        RETURNING tasks.seq, id, tasks.kind, state, -priority AS rank, key, claim, attempt, size,
            started_at, cleanup, CASE WHEN key IS NULL THEN 0 ELSE {KEY} END AS blockers
    ), queued AS (
        INSERT INTO sluicegate.live (seq, kind, blockers, rank, key, claim, attempt, size, run_at,
            started_at, cleanup)
        SELECT seq, kind, blockers, rank, key, claim, attempt, size, now, started_at, cleanup
        FROM requeued
    )
    SELECT coalesce(json_agg(id), '[]'),
        array_agg(rules.moved(kind, state, 'Queued', blockers, rank, seq)),
        array_agg(key) FILTER (WHERE key IS NOT NULL)
    INTO ids, movements, keys FROM requeued;

    PERFORM rules.move(movements), rules.pass_keys(keys);
    RETURN ids;
END $$;
