-- A task that goes from one state to another. A NULL state is outside the store. `rank` and `seq`
-- are set only if it became ready.
CREATE TYPE rules.movement AS (kind text, source text, target text, rank integer, seq bigint);

CREATE FUNCTION rules.moved(
    kind text, source text, target text, blockers integer DEFAULT NULL, rank integer DEFAULT NULL,
    seq bigint DEFAULT NULL
) RETURNS rules.movement LANGUAGE sql IMMUTABLE AS $$
    SELECT ROW(kind, source, target,
        CASE WHEN blockers = 0 THEN rank END, CASE WHEN blockers = 0 THEN seq END)::rules.movement
$$;

-- Keeps the lanes true. Every change of a task's state or readiness comes through here or a claim.
CREATE FUNCTION rules.move(movements rules.movement[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    noted text;
BEGIN
    IF movements IS NULL THEN
        RETURN;
    END IF;
    noted := rules.note_news();

    INSERT INTO sluicegate.lanes AS lane
        (kind, head_rank, head_seq, queued, running, cancelling, succeeded, failed, cancelled)
    SELECT kind, min(rank), min(seq),
        count(*) FILTER (WHERE target = 'Queued') - count(*) FILTER (WHERE source = 'Queued'),
        count(*) FILTER (WHERE target = 'Running') - count(*) FILTER (WHERE source = 'Running'),
        count(*) FILTER (WHERE target = 'Cancelling')
            - count(*) FILTER (WHERE source = 'Cancelling'),
        count(*) FILTER (WHERE target = 'Succeeded')
            - count(*) FILTER (WHERE source = 'Succeeded'),
        count(*) FILTER (WHERE target = 'Failed') - count(*) FILTER (WHERE source = 'Failed'),
        count(*) FILTER (WHERE target = 'Cancelled')
            - count(*) FILTER (WHERE source = 'Cancelled')
    FROM unnest(movements) GROUP BY kind
    ON CONFLICT (kind) DO UPDATE SET
        head_rank = least(lane.head_rank, excluded.head_rank),
        head_seq = least(lane.head_seq, excluded.head_seq),
        queued = lane.queued + excluded.queued,
        running = lane.running + excluded.running,
        cancelling = lane.cancelling + excluded.cancelling,
        succeeded = lane.succeeded + excluded.succeeded,
        failed = lane.failed + excluded.failed,
        cancelled = lane.cancelled + excluded.cancelled;
END $$;
