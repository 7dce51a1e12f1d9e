-- A task that goes from one state to another. A NULL state is outside the store. `rank` and `seq`
-- are set only if it became ready.
CREATE TYPE rules.movement AS (
    kind text, source text, target text, rank bigint, seq bigint, group_name text
);

CREATE FUNCTION rules.moved(
    kind text, source text, target text, blockers integer DEFAULT NULL, rank bigint DEFAULT NULL,
    seq bigint DEFAULT NULL, in_group text DEFAULT NULL
) RETURNS rules.movement LANGUAGE sql IMMUTABLE AS $$
    SELECT ROW(kind, source, target,
        CASE WHEN blockers = 0 THEN rank END, CASE WHEN blockers = 0 THEN seq END, in_group
    )::rules.movement
$$;

-- Updates the lanes' counts and heads. Every change of a task's state or readiness comes through
-- here or a claim.
CREATE FUNCTION rules.move(movements rules.movement[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    noted text;
BEGIN
    IF movements IS NULL THEN
        RETURN;
    END IF;
    noted := rules.note_news();

    INSERT INTO sluicegate.lanes AS lane (kind, head_rank, head_seq, spans, queued, queued_children,
        running, cancelling, waiting, sleeping, waiting_children, unwinding, succeeded, failed,
        cancelled)
    SELECT kind, min(rank), min(seq),
        CASE WHEN min(rank) < max(rank) THEN rules.merged(
            array_agg(ARRAY[rank, seq, rank]) FILTER (WHERE rank IS NOT NULL)
        ) END,
        sum(CASE state WHEN 'Queued' THEN tasks ELSE 0 END),
        sum(CASE state WHEN 'QueuedChild' THEN tasks ELSE 0 END),
        sum(CASE state WHEN 'Running' THEN tasks ELSE 0 END),
        sum(CASE state WHEN 'Cancelling' THEN tasks ELSE 0 END),
        sum(CASE state WHEN 'Waiting' THEN tasks ELSE 0 END),
        sum(CASE state WHEN 'Sleeping' THEN tasks ELSE 0 END),
        sum(CASE state WHEN 'WaitingChild' THEN tasks ELSE 0 END),
        sum(CASE state WHEN 'Unwinding' THEN tasks ELSE 0 END),
        sum(CASE state WHEN 'Succeeded' THEN tasks ELSE 0 END),
        sum(CASE state WHEN 'Failed' THEN tasks ELSE 0 END),
        sum(CASE state WHEN 'Cancelled' THEN tasks ELSE 0 END)
    FROM (
        SELECT kind, source, target, count(*)::integer AS moved,
            min(rank) FILTER (WHERE group_name IS NULL) AS rank,
            min(seq) FILTER (WHERE group_name IS NULL) AS seq
        FROM unnest(movements) GROUP BY kind, source, target, rank
    ) AS alike, LATERAL (VALUES (source, -moved), (target, moved)) AS change (state, tasks)
    GROUP BY kind
    ON CONFLICT (epoch, kind) DO UPDATE SET
        head_rank = least(lane.head_rank, excluded.head_rank),
        head_seq = least(lane.head_seq, excluded.head_seq),
        spans = rules.joined(
            lane.head_rank, lane.head_seq, lane.spans,
            excluded.head_rank, excluded.head_seq, excluded.spans
        ),
        queued = lane.queued + excluded.queued,
        queued_children = lane.queued_children + excluded.queued_children,
        running = lane.running + excluded.running,
        cancelling = lane.cancelling + excluded.cancelling,
        waiting = lane.waiting + excluded.waiting,
        sleeping = lane.sleeping + excluded.sleeping,
        waiting_children = lane.waiting_children + excluded.waiting_children,
        unwinding = lane.unwinding + excluded.unwinding,
        succeeded = lane.succeeded + excluded.succeeded,
        failed = lane.failed + excluded.failed,
        cancelled = lane.cancelled + excluded.cancelled;

    IF EXISTS (SELECT FROM unnest(movements) WHERE group_name IS NOT NULL) THEN
        PERFORM rules.move_in_groups(movements);
    END IF;
END $$;
